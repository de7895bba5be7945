"""The program that runs an embedded Ray cluster, for as long as its standard input is open.

`ray.init` cannot start one without the dashboard's process, which asks cloud metadata addresses
where it runs. So this uses Ray's private parts, in a process of its own.
"""

import contextlib
import os
import threading
import time
from pathlib import Path
from typing import Any

import psutil
from ray import _raylet
from ray._private import log_monitor, node, parameter, ray_constants, services, utils
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled

_OBJECT_STORE_BYTES = 80 * 2**20  # Ray's least. Adapters that do not fit go through its disk.
_LOG_INTERVAL_S = 0.5
_AGENT_PORTS = (
    _raylet.DASHBOARD_AGENT_LISTEN_PORT_NAME,
    _raylet.METRICS_AGENT_PORT_NAME,
    _raylet.METRICS_EXPORT_PORT_NAME,
)
_RAY_CONFIG = {
    "enable_metrics_collection": False,
    "enable_pipe_based_agent_to_parent_health_check": True,
    "worker_maximum_startup_concurrency": os.cpu_count() or 1,
    # Ray adds this to the niceness that an actor inherits. Its default of 15 would let any other
    # busy program on the machine starve the workers.
    "worker_niceness": 0,
    # An idle fleet should not wake for the upkeep of objects, tasks and other nodes: it has none.
    "event_stats": False,
    "task_events_report_interval_ms": 0,
    "memory_monitor_refresh_ms": 1000,
    "raylet_report_resources_period_milliseconds": 1000,
    "gcs_pull_resource_loads_period_milliseconds": 10_000,
    "io_context_monitor_probe_interval_ms": 10_000,
    "kill_idle_workers_interval_ms": 10_000,
    "local_fs_monitor_interval_ms": 10_000,
    "object_manager_timer_freq_ms": 10_000,
    "raylet_check_gc_period_milliseconds": 10_000,
    "report_worker_backlog_interval_ms": 10_000,
}


class _Head(node.Node):  # type: ignore[misc]
    """Is Ray's head node, without the dashboard. It prints where its logs are."""

    def start_head_processes(self) -> None:
        print("logs", self.get_logs_dir_path(), flush=True)
        super().start_head_processes()
        for name in _AGENT_PORTS:  # The raylet waits to hear them, and -1 means that there is none.
            _raylet.persist_port(self.get_session_dir_path(), self.node_id, name, -1)

    def start_api_server(self, **_: object) -> None:
        """Starts no dashboard."""


def _do_without_the_dashboards_agent() -> None:
    """Replaces the agent, which a raylet insists on, with a program that only waits to end."""
    command_of = services._build_python_executable_command_memory_profileable

    def replacement(component: str, *arguments: Any, **keywords: Any) -> Any:
        if component == ray_constants.PROCESS_TYPE_DASHBOARD_AGENT:
            return ["sh", "-c", "read line"]
        return command_of(component, *arguments, **keywords)

    services._build_python_executable_command_memory_profileable = replacement
    utils.get_dashboard_dependency_error = ImportError  # Ray would import them all to find out.


def _start() -> _Head:
    ensure_token_if_auth_enabled()
    _do_without_the_dashboards_agent()
    parameters = parameter.RayParams(
        num_cpus=0,  # Workers divide the cores themselves, and Ray keeps no idle processes.
        object_store_memory=_OBJECT_STORE_BYTES,
        no_monitor=True,  # the autoscaler
        include_log_monitor=False,
        log_to_stderr=False,
        _system_config=_RAY_CONFIG,
    )
    return _Head(parameters, head=True, shutdown_at_exit=False)


def _forward_logs(head: _Head) -> None:
    """Forwards the actors' logs, in place of Ray's own process, which looks ten times a second."""
    monitor = log_monitor.LogMonitor(
        head.node_ip_address, head.get_logs_dir_path(), head.get_gcs_client(), psutil.pid_exists
    )
    while True:
        monitor.update_log_filenames()
        monitor.open_closed_files()
        if not monitor.check_log_files_and_publish_updates():
            time.sleep(_LOG_INTERVAL_S)


def _end_with_input() -> None:
    """Ends the cluster when standard input closes, as it does however the parent ends."""
    os.read(0, 1)
    _kill_descendants()
    os._exit(0)


def _kill_descendants() -> None:
    """Kills every process below this one, and waits up to 5 s for them to die."""
    processes = psutil.Process().children(recursive=True)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + 5
    for process in processes:
        with contextlib.suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)


def main() -> None:
    """Starts the cluster, prints its address for `EmbeddedCluster`, and waits for the end."""
    ending = threading.Thread(target=_end_with_input, daemon=True)
    ending.start()
    try:
        head = _start()
        print("address", head.gcs_address, flush=True)
        with Path(head.get_logs_dir_path(), "warmfleet_head.log").open("w") as log:
            for output in (1, 2):  # Nobody reads them from here on.
                os.dup2(log.fileno(), output)
        threading.Thread(target=_forward_logs, args=[head], daemon=True).start()
        ending.join()  # Linux kills Ray's processes when the thread that started them ends.
    finally:
        _kill_descendants()


if __name__ == "__main__":
    main()
