"""The CPU time that an idle fleet takes, and how soon it then notices each kind of fault.

CPU time is the kernel's count for every thread of `warmfleet serve` and the processes below it.
"""

import argparse
import os
import signal
import time
from datetime import datetime
from pathlib import Path

import psutil
import reporting
from fleets import Served, eventually

from warmfleet import Client
from warmfleet.core.options import DEFAULT_MODEL

SETTLE_S = 15
# The worker's number or None for the controller, and the signal.
FAULTS = [(0, signal.SIGKILL), (None, signal.SIGKILL), (1, signal.SIGSTOP), (None, signal.SIGSTOP)]


def cpu_s(process):
    """Linux's clock for a process, which unlike /proc/PID/stat counts nanoseconds."""
    return time.clock_gettime(~process.pid << 3 | 2)


def title(process):
    scripts = [word for word in process.cmdline()[:3] if word.endswith(".py")]
    return Path(scripts[0]).name if scripts else process.name().partition(".")[0]


def measure_idle(served, seconds):
    processes = [psutil.Process(served.process.pid), *served.descendants()]
    reporting.figure(f"starting took {sum(map(cpu_s, processes)):.1f} s of CPU time")
    time.sleep(SETTLE_S)
    before = list(map(cpu_s, processes))
    time.sleep(seconds)
    shares = [(cpu_s(p) - was) / seconds for p, was in zip(processes, before, strict=True)]
    table = reporting.Table("process", "share of a core")
    for process, share in zip(processes, shares, strict=True):
        table.row(title(process), f"{share:.2%}")
    table.row("all", f"{sum(shares):.2%}")


def measure_fault(served, client, slot, number):
    def restarts():
        return [record for record in served.records() if record["message"] == "Restarting."]

    eventually(lambda: client.status().is_whole, 240)
    status, earlier = client.status(), len(restarts())
    began = time.time()
    os.kill((status.controller if slot is None else status.workers[slot]).pid, number)
    record = eventually(lambda: restarts()[earlier:])[0]
    noticed_s = datetime.fromisoformat(record["time"]).timestamp() - began
    reporting.figure(f"{record['part']}, {number.name}: noticed after {noticed_s:.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=60)
    arguments = parser.parse_args()
    flags = ["--workers", arguments.workers, "--num-blocks", 512]
    with Served("serve", arguments.model, *flags) as served, Client(served.address) as client:
        client.generate("Hello")
        measure_idle(served, arguments.seconds)
        for slot, number in FAULTS:
            measure_fault(served, client, slot, number)


if __name__ == "__main__":
    main()
