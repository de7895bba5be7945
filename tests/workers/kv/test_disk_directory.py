"""The shared directory: its owner, its size, and writers that race or die."""

import errno
import fcntl
import os
import resource
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.engines import Driver
from warmfleet.core.errors import ConfigError
from warmfleet.core.options import EngineOptions
from warmfleet.workers.kv import disk_directory
from warmfleet.workers.kv.disk_directory import PAGE_BYTES, DiskDirectory


def directory_at(path, num_pages=100, model=0):
    return DiskDirectory(path, f"v1-{model:032x}", num_pages * PAGE_BYTES)


def name_of(number):
    return f"{number:032x}.0.kv"


def write(directory, number, num_pages=1):
    directory.write(name_of(number), [bytes(num_pages * PAGE_BYTES)], time.time_ns())


def pages_in(path):
    return sum(file.stat().st_size for file in path.glob("v1-*/*")) // PAGE_BYTES


def test_only_its_owner_can_read_it_whatever_the_umask(tmp_path):
    before = os.umask(0)
    try:
        write(directory_at(tmp_path / "cache"), 0)
    finally:
        os.umask(before)
    modes = [path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")]
    assert sorted(modes) == [0o600, 0o600, 0o700, 0o700]


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777])
@pytest.mark.parametrize("is_inner", [False, True])
def test_a_directory_that_others_can_write_is_refused(tmp_path, mode, is_inner):
    write(directory := directory_at(tmp_path), 0)
    (directory.folder if is_inner else tmp_path).chmod(mode)
    with pytest.raises(ConfigError, match=r"other users can write .* mode 700"):
        directory_at(tmp_path)
    with pytest.raises(ConfigError, match="other users can write"):
        write(directory, 1)


def test_another_users_directory_is_refused_and_their_files_are_not_read(tmp_path, monkeypatch):
    write(directory := directory_at(tmp_path), 0)
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    with pytest.raises(ConfigError, match="belongs to another user"):
        directory_at(tmp_path)
    with pytest.raises(PermissionError), directory.open(name_of(0)):
        pass


def test_options_that_cannot_work_are_refused_by_name(tmp_path):
    (file := tmp_path / "file").touch()
    for path in (file, file / "below"):
        with pytest.raises(ConfigError, match=r"disk_cache_dir: cannot use .* [nN]ot a directory"):
            directory_at(path)
    with pytest.raises(ConfigError, match="disk_cache_gb: one run"):
        Driver(disk_cache_dir=tmp_path, disk_cache_gb=1e-6)
    with pytest.raises(ConfigError, match=r"disk_cache_dir.*null"):
        EngineOptions.parse({"disk_cache_dir": "a\0b"})


def test_the_path_means_the_same_in_every_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    paths = [EngineOptions(disk_cache_dir=name).disk_cache_dir for name in ("kv", "~/kv", "")]
    assert paths == [tmp_path / "kv", tmp_path / "home" / "kv", None]


@pytest.mark.parametrize("refuses_direct", [False, True])
def test_a_file_has_exactly_its_parts_however_it_is_written(tmp_path, monkeypatch, refuses_direct):
    def refuse(file, command, flags, fcntl=fcntl.fcntl):
        if flags:
            raise OSError(errno.EINVAL, "Invalid argument")
        fcntl(file, command, flags)

    if refuses_direct:
        monkeypatch.setattr(fcntl, "fcntl", refuse)
    directory, random = directory_at(tmp_path, 1000), np.random.default_rng(0)
    for number, size in enumerate([1, 2**18 - 8, 2**20 + 77, 5000, 2**19]):
        blocks = random.integers(0, 256, size, np.uint8)
        directory.write(name_of(number), [b"head", blocks.data, b"tail"], 1)
        with directory.open(name_of(number)) as (file, stored_size):
            assert (file.read(), stored_size) == (b"head" + blocks.tobytes() + b"tail", size + 8)


def test_a_write_that_the_system_cuts_short_leaves_no_file(tmp_path):
    directory, limits = directory_at(tmp_path, 1000), resource.getrlimit(resource.RLIMIT_FSIZE)
    write_pages = disk_directory._write_pages

    def write_with_little_room(*arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**18, limits[1]))
        try:
            write_pages(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="too large"):
        patch.setattr(disk_directory, "_write_pages", write_with_little_room)
        write(directory, 0, 100)
    assert not list(directory.folder.iterdir())


def test_several_writers_of_two_models_never_pass_the_bound(tmp_path):
    sizes = []

    def fill(writer):
        directory = directory_at(tmp_path, 40, model=writer % 2)
        for number in range(60):
            write(directory, 1000 * writer + number, 1 + number % 3)
            with disk_directory._locked_tally(tmp_path):
                sizes.append(pages_in(tmp_path))

    with ThreadPoolExecutor(4) as writers:
        list(writers.map(fill, range(4)))
    assert 36 <= max(sizes) <= 40


@pytest.mark.parametrize("tally", [b"", b"0" * 20, b"not a number at all!"])
def test_a_new_writer_counts_for_itself_and_deletes_nothing_but_blocks(tmp_path, tally):
    directory = directory_at(tmp_path)
    for number in range(20):
        write(directory, number)
    (tmp_path / "warmfleet-usage").write_bytes(tally)
    (tmp_path / "notes").mkdir()
    for other in (others := [tmp_path / "notes" / name_of(0), directory.folder / "notes.txt"]):
        other.write_text("mine")
    write(smaller := directory_at(tmp_path, 10), 20)
    assert pages_in(tmp_path) == 10
    smaller.clear()
    assert pages_in(tmp_path) == 0 and all(other.exists() for other in others)


def test_a_file_that_another_is_writing_counts_and_is_not_deleted(tmp_path):
    write(directory := directory_at(tmp_path, 10), 0)
    (directory.folder / f"{1:032x}.tmp").write_bytes(bytes(8 * PAGE_BYTES))
    with pytest.raises(OSError, match="being written"):
        write(directory_at(tmp_path, 10), 2, num_pages=3)
    assert pages_in(tmp_path) == 8


def test_a_file_system_that_is_smaller_than_the_bound_still_turns_over(tmp_path, monkeypatch):
    def resize(file, size, ftruncate=os.ftruncate):
        if pages_in(tmp_path) >= 20:
            raise OSError(errno.ENOSPC, "No space left on device")
        ftruncate(file, size)

    monkeypatch.setattr(os, "ftruncate", resize)
    directory = directory_at(tmp_path, 1000)
    for number in range(80):
        write(directory, number)
    assert sorted(os.listdir(directory.folder)) == [*map(name_of, range(60, 80))]


_DIES_IN_A_WRITE = """
import os, sys, pathlib
from warmfleet.workers.kv.disk_directory import DiskDirectory
directory = DiskDirectory(pathlib.Path(sys.argv[1]), "v1-" + "0" * 32, 2**20)
directory.write(sys.argv[2], [b"whole"], 1)
os.ftruncate = lambda *arguments: os.kill(os.getpid(), 9)  # with the lock held
directory.write(sys.argv[3], [b"torn"], 1)
"""


def test_a_killed_writer_leaves_whole_files_no_lock_and_scraps_that_are_swept(tmp_path):
    command = [sys.executable, "-c", _DIES_IN_A_WRITE, tmp_path, name_of(0), name_of(1)]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    assert [file.read_bytes() for file in tmp_path.glob("*/*.kv")] == [b"whole"]
    write(directory_at(tmp_path), 2)
    (scrap,) = tmp_path.glob("*/*.tmp")
    os.utime(scrap, (0, time.time() - disk_directory.ABANDONED_AFTER_S - 1))
    write(directory_at(tmp_path), 3)
    assert not scrap.exists()
