"""Starts each side of the agents' race: warmfleet, or `vllm serve` behind vllm-router.

A side has two workers of one thread each, listens only on loopback, and gets the same number of
tokens of cache.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import httpx
from fleets import Served, eventually
from peer_engines import VLLM_ENVIRONMENT

NUM_WORKERS = 2
WARMFLEET_BLOCK_SIZE = 16  # its default
# vLLM's smallest on a CPU. Its default of 128 would cost it hits on turns that are scaled down.
VLLM_BLOCK_SIZE = 32
# Those that can keep a session on one worker come first.
POLICIES = (
    "kv_aware",
    "sticky_least_loaded",
    "cache_aware",
    "consistent_hash",
    "power_of_two",
    "round_robin",
    "random",
)
# To vLLM, `*:0` is a free port of VLLM_HOST_IP, which is loopback.
_KV_EVENTS = {
    "enable_kv_cache_events": True,
    "endpoint": "tcp://*:0",
    "replay_endpoint": "tcp://*:0",
}
_START_TIMEOUT_S = 3600  # vLLM compiles.


def serve_warmfleet(model, cache_tokens, dtype):
    """Returns a running fleet with default settings, as a context manager."""
    size = ["--workers", NUM_WORKERS, "--cpus-per-worker", 1]
    size += ["--num-blocks", cache_tokens // WARMFLEET_BLOCK_SIZE]
    return Served("serve", model, "--dtype", dtype, *size)


class Server:
    """Runs one HTTP server, and its children, on a free port of loopback."""

    def __init__(self, command, log, variables):
        port = _free_port()
        self.url = f"http://127.0.0.1:{port}"
        command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
        environment = os.environ | variables
        self._log = log
        self._process = subprocess.Popen(
            command, env=environment, stdout=log, stderr=log, process_group=0
        )

    def wait_until_ready(self):
        eventually(self._is_ready, _START_TIMEOUT_S)

    def send_signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def close(self):
        self.send_signal(signal.SIGKILL)
        self._process.wait()

    def _is_ready(self):
        if self._process.poll() is not None:
            raise RuntimeError(f"{self._process.args} did not start; see {self._log.name}.")
        address = httpx.URL(self.url)
        with contextlib.suppress(OSError, httpx.TransportError):
            # Making an HTTP client takes CPU time from the server that is starting.
            socket.create_connection((address.host, address.port)).close()
            return httpx.get(f"{self.url}/health", trust_env=False).is_success
        return False


class VllmWorkers(contextlib.ExitStack):
    """Holds a `vllm serve` for each worker. They are stopped while no router is in front of them.

    `environment` is the virtual environment that has vLLM and vllm-router. `cache_tokens` is the
    most that a worker will be given.
    """

    def __init__(self, environment, model, cache_tokens, max_model_len, dtype, log):
        super().__init__()
        self._bin = Path(environment) / "bin"
        self._model = model
        self._log = log
        folder = self.enter_context(tempfile.TemporaryDirectory())
        self._size_file = Path(folder) / "num-blocks"
        self._servers = []
        libraries = f"libtcmalloc_minimal.so.4:{Path(environment) / 'lib/libiomp5.so'}"
        command = [self._bin / "vllm", "serve", model, "--dtype", dtype]
        command += ["--max-model-len", max_model_len, "--block-size", VLLM_BLOCK_SIZE]
        # It keeps one block for itself.
        command += ["--num-gpu-blocks-override", cache_tokens // VLLM_BLOCK_SIZE + 1]
        command += ["--enable-prompt-tokens-details", "--enable-scale-out"]
        command += ["--scheduler-cls", "vllm_resizable.ResizableScheduler"]
        command += ["--kv-events-config", json.dumps(_KV_EVENTS)]
        command += ["--disable-uvicorn-access-log"]
        variables = VLLM_ENVIRONMENT | {
            # One thread on either core, as ours has.
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "OMP_NUM_THREADS": "1",
            "VLLM_CPU_KVCACHE_SPACE": "1",
            "VLLM_SERVER_DEV_MODE": "1",  # for /reset_prefix_cache
            "LD_PRELOAD": libraries,
            "PYTHONPATH": str(Path(__file__).parent),
            "RACE_NUM_BLOCKS_FILE": str(self._size_file),
        }
        for _ in range(NUM_WORKERS):
            self._servers.append(Server(command, log, variables))
            self.callback(self._servers[-1].close)

    def wait_until_ready(self):
        for server in self._servers:
            server.wait_until_ready()
        self._send_signal(signal.SIGSTOP)

    @contextlib.contextmanager
    def behind_router(self, policy, cache_tokens):
        """Empties and resizes the caches, and gives the URL of a new router with this policy."""
        self._size_file.write_text(str(cache_tokens // VLLM_BLOCK_SIZE))
        self._send_signal(signal.SIGCONT)
        urls = [server.url for server in self._servers]
        for url in urls:
            eventually(lambda url=url: _reset_cache(url))
        command = [self._bin / "vllm-router", "--policy", policy, "--worker-urls", *urls]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", _free_port()]
        command += ["--worker-startup-check-interval", 1, "--log-level", "warning"]
        if policy == "kv_aware":
            command += ["--kv-event-block-size", VLLM_BLOCK_SIZE, "--kv-event-model", self._model]
            for url in urls:
                (source,) = httpx.get(f"{url}/kv_event_sources", trust_env=False).json().values()
                command += ["--kv-event-source", f"{url}={source['endpoint']}"]
                command += ["--kv-event-replay-source", f"{url}={source['replay_endpoint']}"]
        router = Server(command, self._log, {"HF_HUB_OFFLINE": "1"})
        try:
            router.wait_until_ready()
            yield router.url
        finally:
            router.close()
            self._send_signal(signal.SIGSTOP)

    def _send_signal(self, number):
        for server in self._servers:
            server.send_signal(number)


def _reset_cache(url):
    """Returns False while requests of a run that was cut short still hold blocks."""
    reply = httpx.post(f"{url}/reset_prefix_cache", trust_env=False, timeout=60)
    return reply.raise_for_status().json()["success"]


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
