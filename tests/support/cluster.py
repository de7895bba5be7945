"""Real Ray clusters on hosts of our own: Linux namespaces with no route to anywhere else.

`ray start` runs a process that asks cloud metadata addresses where it is, so it must never run on
the machine's own network. Each host also has its own process ids, so that stopping the one process
that we started stops everything on the host.
"""

import contextlib
import json
import os
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from support.served import START_TIMEOUT_S, eventually, is_alive

_UNSHARE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
_REAP_FOREVER = "import signal as s; s.signal(s.SIGCHLD, s.SIG_IGN); s.pause()"
_REDIS = shutil.which("redis-server") or shutil.which("valkey-server")
_FAKE_PROVIDER = "ray.autoscaler._private.fake_multi_node.node_provider"
_HEAD_IP, _REDIS_IP = "10.77.0.1", "10.77.0.254"


def require_namespaces():
    tools = all(map(shutil.which, ["unshare", "nsenter", "mount", "ip"]))
    if not tools or subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("cannot make a network namespace: it takes root, util-linux and iproute2")


class Host:
    """A context manager. It starts with only loopback; a command runs there after `prefix`."""

    def __init__(self, environment):
        self.ip = "127.0.0.1"
        self._holder = subprocess.Popen([*_UNSHARE, sys.executable, "-c", _REAP_FOREVER])
        self.pid = eventually(psutil.Process(self._holder.pid).children)[0].pid
        eventually(lambda: _REAP_FOREVER in psutil.Process(self.pid).cmdline()[2:3])
        variables = [f"{name}={value}" for name, value in environment.items()]
        self.prefix = ["nsenter", f"--target={self.pid}", "--net", "--pid", "--mount", "--wd=."]
        self.prefix += ["env", *variables]
        self.run("ip", "link", "set", "lo", "up")

    def run(self, *command, check=True, timeout=300, **popen):
        done = subprocess.run(
            [*self.prefix, *map(str, command)],
            capture_output=True,
            text=True,
            timeout=timeout,
            **popen,
        )
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    def listens_on(self, port):
        return bool(self.run("ss", "--listening", "--tcp", "--no-header", f"sport = {port}").stdout)

    def stop(self):
        self._holder.kill()
        self._holder.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


class Cluster(contextlib.ExitStack):
    """A head with no resources, and the nodes that are added to it. A context manager.

    With `separate_hosts`, each node has a host of its own on one bridge. Otherwise all share one
    host that has only loopback.

    With `max_nodes`, Ray's autoscaler adds and removes up to so many nodes of one CPU. With
    `redis`, the hosts are separate, the head keeps its state in a Redis, and `start_head` is the
    caller's to call, again after `head.stop()`.
    """

    def __init__(self, separate_hosts=False, dashboard=False, max_nodes=0, redis=False):
        super().__init__()
        self._separate_hosts = separate_hosts or redis
        self._dashboard, self._max_nodes, self._has_redis = dashboard, max_nodes, redis
        self._num_nodes = 0

    def __enter__(self):
        require_namespaces()
        if self._has_redis and not _REDIS:
            pytest.skip("needs redis-server or valkey-server; Debian's package is `redis-server`")
        super().__enter__()
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        return self

    def add_node(self, num_cpus=1):
        """Returns the node's host."""
        self._num_nodes += 1
        host = self._join(f"10.77.0.{self._num_nodes + 1}") if self._separate_hosts else self.head
        host.run(*self._ray_start(host, f"--address={self.address}", f"--num-cpus={num_cpus}"))
        return host

    def count_nodes(self):
        """Those beside the head on its host."""
        count = -1
        for process in psutil.Process(self.head.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                count += process.name() == "raylet" and is_alive(process)
        return count

    def start_head(self, script, log, **variables):
        """On a new host, runs a container's script as KubeRay would. Returns once Ray listens."""
        self.head = self._join(_HEAD_IP)
        start = shlex.join(self._ray_start(self.head, *self._head_flags, "--block"))
        variables |= {"KUBERAY_GEN_RAY_START_CMD": start, "RAY_REDIS_ADDRESS": f"{_REDIS_IP}:6379"}
        words = [f"{name}={value}" for name, value in variables.items()]
        process = subprocess.Popen([*self.head.prefix, *words, *script], stdout=log, stderr=log)
        self.callback(process.wait)
        self.callback(self.head.stop)
        eventually(lambda: self.head.listens_on(6379), START_TIMEOUT_S)

    def _start(self):
        # Short, because Ray's socket paths are made from it.
        self._folder = self.enter_context(tempfile.TemporaryDirectory(prefix="ray", dir="/tmp"))
        self._environment = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_TMPDIR": self._folder,
            "TMPDIR": tempfile.mkdtemp(dir=self._folder),
            "HF_HUB_OFFLINE": "1",
        }
        self.address = f"{_HEAD_IP if self._separate_hosts else '127.0.0.1'}:6379"
        self.dashboard_url = "http://127.0.0.1:8265"
        self._head_flags = ["--head", "--num-cpus=0", "--disable-usage-stats"]
        self._head_flags += [f"--include-dashboard={self._dashboard}"]
        if self._max_nodes:
            self._configure_autoscaler()
        if self._has_redis:
            # As for pods. And a dead head refuses its checks at once, so they can be frequent.
            self._environment["RAY_gcs_rpc_server_reconnect_timeout_s"] = "600"
            self._environment["RAY_health_check_period_ms"] = "500"
        self._bridge = self._new_host()
        if self._separate_hosts:
            self._bridge.run("ip", "link", "add", "lan", "type", "bridge")
            self._give_address(self._bridge, "lan", _REDIS_IP if self._has_redis else _HEAD_IP)
        if self._has_redis:
            password = secrets.token_hex(16)
            self._head_flags += [f"--redis-password={password}"]
            flags = ["--requirepass", password, "--dir", self._folder, "--daemonize", "yes"]
            self._bridge.run(_REDIS, *flags, "--pidfile", Path(self._folder, "redis.pid"))
        else:
            self.head = self._bridge
            self.head.run(*self._ray_start(self.head, *self._head_flags))

    def _configure_autoscaler(self):
        """Ray's provider for one machine, whose nodes are processes."""
        node = {"node_config": {}, "resources": {"CPU": 1, "object_store_memory": 80_000_000}}
        config = {
            "cluster_name": "test",
            "max_workers": self._max_nodes,
            "idle_timeout_minutes": 0.05,
            "provider": {
                "type": "external",  # By its own name it needs a file that Ray's wheel lacks.
                "module": f"{_FAKE_PROVIDER}.FakeMultiNodeProvider",
                "gcs_address": self.address,
                "launch_multiple": True,
                "use_node_id_as_ip": True,
                "disable_node_updaters": True,
                "disable_launch_config_check": True,
            },
            "auth": {},
            "file_mounts": {},
            "cluster_synced_files": [],
            **{f"{who}setup_commands": [] for who in ("", "head_", "worker_")},
            **{f"{who}_start_ray_commands": [] for who in ("head", "worker")},
            "head_node_type": "ray.head.default",
            "available_node_types": {
                "ray.head.default": {"node_config": {}, "resources": {"CPU": 0}, "max_workers": 0},
                "cpu": node | {"min_workers": 0, "max_workers": self._max_nodes},
            },
        }
        path = Path(self._folder, "autoscaler.json")
        path.write_text(json.dumps(config))
        self._head_flags += [f"--autoscaling-config={path}"]
        self._environment |= {
            "RAY_FAKE_CLUSTER": "1",
            "RAY_enable_autoscaler_v2": "1",
            "RAY_CLOUD_INSTANCE_ID": "f" * 51 + "0" * 5,  # the provider's name for its head
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        }

    def _join(self, ip):
        """A new host on the bridge. One that takes over an address also takes its MAC address."""
        host = self._new_host()
        link, mac = f"to{host.pid}", f"02:00:00:00:00:{int(ip.rpartition('.')[2]):02x}"
        pair = ["type", "veth", "peer", "name", "eth0", "address", mac, "netns", str(host.pid)]
        enter = ["nsenter", f"--target={self._bridge.pid}", "--net"]
        subprocess.run([*enter, "ip", "link", "add", link, *pair], check=True)
        self._bridge.run("ip", "link", "set", link, "master", "lan", "up")
        self._give_address(host, "eth0", ip)
        return host

    def _new_host(self):
        host = self.enter_context(Host(self._environment))
        # Or processes could tell that they share a machine, and meet in a file.
        host.run("mount", "-t", "tmpfs", "tmpfs", self._environment["TMPDIR"])
        return host

    def _give_address(self, host, device, ip):
        host.ip = ip
        host.run("ip", "address", "add", f"{host.ip}/24", "dev", device)
        host.run("ip", "link", "set", device, "up")

    def _ray_start(self, host, *arguments):
        first_port = 20000 + 1000 * self._num_nodes
        return (
            "ray",
            "start",
            *arguments,
            f"--node-ip-address={host.ip}",
            "--object-store-memory=80000000",
            f"--min-worker-port={first_port}",
            f"--max-worker-port={first_port + 900}",
            f"--dashboard-agent-listen-port={first_port + 999}",
        )
