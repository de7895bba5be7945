"""Real Ray clusters on hosts of our own: Linux namespaces with no route to anywhere else.

`ray start` runs a process that asks cloud metadata addresses where it is, so it must never run on
the machine's own network. Each host also has its own process ids, so that stopping the one process
that we started stops everything on the host.
"""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from support.served import eventually

_UNSHARE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
_REAP_FOREVER = "import signal as s; s.signal(s.SIGCHLD, s.SIG_IGN); s.pause()"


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
    """

    def __init__(self, separate_hosts=False, dashboard=False):
        super().__init__()
        self._separate_hosts = separate_hosts
        self._dashboard = dashboard
        self._num_nodes = 0

    def __enter__(self):
        require_namespaces()
        super().__enter__()
        try:
            self._start_head()
        except BaseException:
            self.close()
            raise
        return self

    def add_node(self, num_cpus=1):
        """Returns the node's host."""
        self._num_nodes += 1
        host = self.head
        if self._separate_hosts:
            host, link = self._new_host(), f"node{self._num_nodes}"
            pair = ["type", "veth", "peer", "name", "eth0", "netns", host.pid]
            enter_head = ["nsenter", f"--target={self.head.pid}", "--net"]
            add = [*enter_head, "ip", "link", "add", link, *map(str, pair)]
            subprocess.run(add, check=True)
            self.head.run("ip", "link", "set", link, "master", "lan", "up")
            self._give_address(host, "eth0")
        self._start_ray(host, f"--address={self.address}", f"--num-cpus={num_cpus}")
        return host

    def _start_head(self):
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
        self.head = self._new_host()
        if self._separate_hosts:
            self.head.run("ip", "link", "add", "lan", "type", "bridge")
            self._give_address(self.head, "lan")
        self.address = f"{self.head.ip}:6379"
        self.dashboard_url = "http://127.0.0.1:8265"
        dashboard = f"--include-dashboard={self._dashboard}"
        self._start_ray(self.head, "--head", "--num-cpus=0", dashboard, "--disable-usage-stats")

    def _new_host(self):
        host = self.enter_context(Host(self._environment))
        # Or processes could tell that they share a machine, and meet in a file.
        host.run("mount", "-t", "tmpfs", "tmpfs", self._environment["TMPDIR"])
        return host

    def _give_address(self, host, device):
        host.ip = f"10.77.0.{self._num_nodes + 1}"
        host.run("ip", "address", "add", f"{host.ip}/24", "dev", device)
        host.run("ip", "link", "set", device, "up")

    def _start_ray(self, host, *arguments):
        first_port = 20000 + 1000 * self._num_nodes
        host.run(
            "ray",
            "start",
            *arguments,
            f"--node-ip-address={host.ip}",
            "--object-store-memory=80000000",
            f"--min-worker-port={first_port}",
            f"--max-worker-port={first_port + 900}",
            f"--dashboard-agent-listen-port={first_port + 999}",
        )
