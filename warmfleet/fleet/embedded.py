"""Starts and stops the process that holds an embedded Ray cluster."""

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
    """It ends with `close`, or with this process, however that ends."""

    address: str

    def __init__(self) -> None:
        for _ in range(START_ATTEMPTS):
            if (failure := self._start()) is None:
                return
            self.close()
        raise StartupError(f"Ray did not start in {START_ATTEMPTS} attempts: {failure}.")

    def close(self) -> None:
        self._process.communicate()

    def _start(self) -> str | None:
        """Returns why it failed."""
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("head.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            env=os.environ | _ENVIRONMENT,
            process_group=0,  # A terminal's Ctrl-C is for us, and we drain first.
        )
        assert process.stdout is not None
        limit = threading.Timer(START_TIMEOUT_S, os.killpg, (process.pid, signal.SIGKILL))
        limit.daemon = True
        limit.start()
        cause, logs = "it was killed, or took too long", ""
        try:
            for line in filter(None, map(str.strip, process.stdout)):
                word, _, value = line.partition(" ")
                if word == "address":
                    self.address = value
                    return None
                if word == "logs":
                    logs = f"; its logs are in {value}"
                else:
                    cause = line.rstrip(".")
        finally:
            limit.cancel()
        return cause + logs
