"""The `warmfleet` command, run as a user runs it."""

import contextlib
import json
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

WARMFLEET = str(Path(sys.executable).with_name("warmfleet"))
FREE_PORTS = ["--grpc-port", "0", "--http-port", "0"]
START_TIMEOUT_S = 300  # A first start compiles the kernels.


def eventually(condition, timeout_s=60):
    """The first true value of `condition`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout_s} s"
        time.sleep(0.05)
    return value


def warmfleet(*arguments, prefix=(), check=True, **popen):
    done = subprocess.run(
        [*prefix, WARMFLEET, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=START_TIMEOUT_S,
        **popen,
    )
    assert not check or done.returncode == 0, done.stderr
    return done


def assert_one_sentence(done, *words):
    last = done.stderr.splitlines()[-1]
    assert done.returncode == 1
    assert last.startswith("error: ")
    assert all(word in last for word in words), last
    assert "Traceback" not in done.stderr


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Served:
    """`warmfleet serve` or `warmfleet gateway` on free ports. A context manager."""

    def __init__(
        self,
        *arguments,
        prefix=(),
        wait=True,
        program=(WARMFLEET,),
        timeout_s=START_TIMEOUT_S,
        **popen,
    ):
        self._log = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115
        command = [*prefix, *program, *map(str, arguments), *FREE_PORTS]
        self._is_wrapped = bool(prefix)
        self.process = subprocess.Popen(command, stdout=self._log, stderr=self._log, **popen)
        if wait:
            try:
                self.address, self.http_address = eventually(self._addresses, timeout_s)
            except BaseException:
                self.stop()
                raise
            self.url = f"http://{self.http_address}"

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def records(self):
        """The structured lines of the log."""
        return [json.loads(line) for line in self.log.splitlines() if line.startswith('{"time"')]

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def send_signal(self, number):
        """Signals the command itself, since a `prefix` such as nsenter passes nothing on."""
        with contextlib.suppress(psutil.NoSuchProcess):
            started = psutil.Process(self.process.pid)
            below = started.children() if self._is_wrapped else []
            (below or [started])[0].send_signal(number)

    def stop(self):
        if self.process.poll() is None:
            self.send_signal(signal.SIGTERM)
            try:
                self.process.wait(60)
            except subprocess.TimeoutExpired:
                self.send_signal(signal.SIGKILL)
                raise
        return self.process.returncode

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind is not None:
            print(self.log)
        self.stop()
        self._log.close()

    def _addresses(self):
        assert self.process.poll() is None, self.log
        found = re.search(r"at gRPC (\S+), HTTP (\S+)\n", self.log)
        return found and found.groups()
