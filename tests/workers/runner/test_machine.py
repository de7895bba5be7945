import os

import pytest

from warmfleet.core.errors import ModelError
from warmfleet.workers.runner.machine import HostMemory, MachineShare, host_memory, usable_cores
from warmfleet.workers.runner.memory import MemoryNeeds, cpu_blocks

MIB, GIB = 1 << 20, 1 << 30


def machine(root, membership, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": membership, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.fixture
def sixteen_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)))


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "350000 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/pod/box", {"pod/cpu.max": "400000 100000", "pod/box/cpu.max": "max 100000"}, 4),
        ("3:cpu,cpuacct:/a/b", {"cpu/cpu.cfs_quota_us": 200, "cpu/cpu.cfs_period_us": 100}, 2),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, 16),
    ],
)
def test_cores_follow_affinity_and_quota(sixteen_cores, tmp_path, membership, files, cores):
    assert usable_cores(machine(tmp_path, membership, files)) == cores


def test_ranks_share_cores_without_oversubscribing(monkeypatch):
    monkeypatch.setattr("warmfleet.workers.runner.machine.usable_cores", lambda: 16)
    assert [MachineShare(n).threads() for n in (1, 3, 16, 20)] == [16, 5, 1, 1]
    assert [MachineShare(2, n).threads() for n in (3, 99)] == [3, 16]


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/box",
            {
                "pod/box/memory.max": "max",
                "pod/box/memory.current": 1,
                "pod/memory.max": 100 * MIB,
                "pod/memory.current": 90 * MIB,
                "pod/memory.stat": f"anon 5\nactive_file {20 * MIB}\ninactive_file {30 * MIB}",
            },
        ),
        (
            "4:memory:/docker/abc",
            {
                "memory/memory.limit_in_bytes": 100 * MIB,
                "memory/memory.usage_in_bytes": 90 * MIB,
                "memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {50 * MIB}",
            },
        ),
    ],
)
def test_memory_follows_the_container_less_its_page_cache(tmp_path, membership, files):
    assert host_memory(machine(tmp_path, membership, files)) == HostMemory(60 * MIB, 100 * MIB)


def needs(host_cache=0, num_blocks=None, max_model_len=1024):
    return MemoryNeeds(900 * MIB, 124 * MIB, host_cache, MIB, 16, max_model_len, num_blocks)


def test_the_pool_is_a_quarter_of_what_this_rank_has_left():
    memory = HostMemory(18 * GIB, 32 * GIB)
    assert cpu_blocks(needs(), memory, 2) == 2048
    assert cpu_blocks(needs(host_cache=4 * GIB), memory, 2) == 1024
    assert cpu_blocks(needs(num_blocks=7), memory, 2) == 7


def test_the_pool_grows_to_hold_one_whole_context():
    assert cpu_blocks(needs(max_model_len=8192), HostMemory(2 * GIB, 2 * GIB), 1) == 513


def test_a_rank_that_restarts_beside_loaded_ones_still_fits():
    assert cpu_blocks(needs(), HostMemory(2 * GIB, 8 * GIB), 4) >= 32


@pytest.mark.parametrize(
    ("wanted", "num_processes", "sentence"),
    [
        (needs(), 4, r"each of 4 worker ranks needs 1.0 GiB \(900 MiB for weights.* 3.0 GiB"),
        (needs(num_blocks=4096), 1, r"4.0 GiB for --num-blocks.* 2.0 GiB"),
        (needs(host_cache=GIB), 1, "1.0 GiB for --host-cache-gb"),
    ],
)
def test_too_little_memory_names_the_need_and_what_there_is(wanted, num_processes, sentence):
    with pytest.raises(ModelError, match=sentence):
        cpu_blocks(wanted, HostMemory(2 * GIB, 3 * GIB), num_processes)
