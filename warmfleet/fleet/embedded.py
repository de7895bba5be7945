"""Starts and stops the process that holds an embedded Ray cluster. Its program is `head.py`."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

from warmfleet.core.errors import StartupError

START_ATTEMPTS = 2  # On a busy machine, Ray can give up waiting for its own processes.
START_TIMEOUT_S = 90.0

_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this is what makes every process of Ray's listen on loopback alone.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


class EmbeddedCluster:
    """Runs a Ray cluster on loopback, which ends with `close` or however this process ends."""

    address: str

    def __init__(self) -> None:
        for _ in range(START_ATTEMPTS):
            failure = self._start()
            if failure is None:
                return
            self.close()
        raise StartupError(f"Ray did not start in {START_ATTEMPTS} attempts: {failure}.")

    def close(self) -> None:
        """Closes the head's standard input, and waits until it has killed the cluster."""
        self._process.communicate()

    def _start(self) -> str | None:
        """Starts the head. Returns None once it has an address, or else why it failed."""
        self._process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("head.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            env=os.environ | _ENVIRONMENT,
            process_group=0,  # A terminal's Ctrl-C is for us, and we drain first.
        )
        limit = threading.Timer(START_TIMEOUT_S, os.killpg, (self._process.pid, signal.SIGKILL))
        limit.daemon = True
        limit.start()
        try:
            return self._read_outcome()
        finally:
            limit.cancel()

    def _read_outcome(self) -> str | None:
        """Reads the head's output up to its address. If it ends before, returns its last words."""
        assert self._process.stdout is not None
        cause = "it was killed, or took too long"
        logs = ""
        for line in filter(None, map(str.strip, self._process.stdout)):
            word, _, value = line.partition(" ")
            if word == "address":
                self.address = value
                return None
            if word == "logs":
                logs = f"; its logs are in {value}"
            else:
                cause = line.rstrip(".")
        return cause + logs
