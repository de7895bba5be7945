"""The cores and memory that this process may use, container limits included."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

_ROOT = Path("/")
# Limit, usage, and the key in memory.stat of the page cache: for cgroup v2, then v1.
_MEMORY_FILES = [
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
]


@dataclass(frozen=True, slots=True)
class MachineShare:
    """How many worker ranks share this machine's cores and memory."""

    num_processes: int = 1
    num_threads: int | None = None  # for this one. Unset: an equal share of the cores.

    def threads(self) -> int:
        """Returns how many threads this rank computes with."""
        cores = usable_cores()
        return max(1, min(self.num_threads or cores // self.num_processes, cores))


@dataclass(frozen=True, slots=True)
class HostMemory:
    """The machine's memory in bytes, or its container's if that is less."""

    available: int
    total: int


def usable_cores(root: Path = _ROOT) -> int:
    """Counts the whole cores that the process's affinity and its cgroups' quotas allow."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    for group in _cgroups(root, "cpu"):
        # The words are a quota and its period: in one file for cgroup v2, and in two for v1.
        quota = _words(group / "cpu.max") or [
            *_words(group / "cpu.cfs_quota_us"),
            *_words(group / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, int(quota[0]) // int(quota[1]))
    return max(1, cores)


def host_memory(root: Path = _ROOT) -> HostMemory:
    """Measures the memory that this process can use, within its cgroups' limits."""
    machine = psutil.virtual_memory()
    available = machine.available
    total = machine.total
    for group in _cgroups(root, "memory"):
        words = _words(group / "memory.stat")
        stat = dict(zip(words[::2], words[1::2], strict=False))
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            limit = _words(group / limit_file)
            usage = _words(group / usage_file)
            if limit and usage and limit[0].isdigit():
                # Usage counts the page cache, such as weights just downloaded, which can go.
                cache = sum(int(stat.get(f"{prefix}{k}_file", 0)) for k in ("active", "inactive"))
                available = min(available, int(limit[0]) - max(0, int(usage[0]) - cache))
                total = min(total, int(limit[0]))
    return HostMemory(max(0, available), total)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yields this process's cgroup and those above it, any of which may set a limit.

    In a container the path may not exist under the mount, whose top is then the container's own.
    """
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / part for part in (group, *group.parents))


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
