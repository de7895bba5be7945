"""The directory that workers and fleets share: who may use it, and how large it may grow."""

import contextlib
import errno
import fcntl
import io
import mmap
import os
import re
import secrets
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from warmfleet.core.errors import ConfigError

PAGE_BYTES = 4096
ABANDONED_AFTER_S = 600.0  # for a file that was begun and never renamed

_KEPT_SHARE = 0.9  # Making room reads the whole directory, so it makes more than is needed.
_O_DIRECT = getattr(os, "O_DIRECT", 0)
_LEAST_DIRECT_BYTES = 2**18
_TALLY_DIGITS = 20
_ID_DIGITS = 15  # hexadecimal; they follow the count in the tally
# Nothing else in the directory is counted or deleted.
_FOLDER = re.compile(r"v[0-9]+-[0-9a-f]{32}")
_FILE = re.compile(r"[0-9a-f]{32}\.([0-9]+\.kv|tmp)")


class _StoredFile(NamedTuple):
    """A file that may be deleted to make room. The one used longest ago sorts first."""

    used_ns: int
    size: int
    path: str


def claim_directory(path: Path) -> int:
    """Creates the directory, or checks that no other user can put files there.

    It returns the directory's id, a random number by which workers see that they share it.
    """
    try:
        path.mkdir(0o700, parents=True, exist_ok=True)
        _check_private(path)
        with _locked_tally(path) as tally:
            text = os.pread(tally, _ID_DIGITS, _TALLY_DIGITS)
            if not re.fullmatch(b"[0-9a-f]{%d}" % _ID_DIGITS, text):
                text = secrets.token_hex(_ID_DIGITS)[:_ID_DIGITS].encode()
                os.pwrite(tally, text, _TALLY_DIGITS)
            return int(text, 16)
    except OSError as error:
        cause = "it is not a directory" if isinstance(error, FileExistsError) else error.strerror
        raise ConfigError(f"Option disk_cache_dir: cannot use {path}: {cause}.") from None


class DiskDirectory:
    """Keeps one model's files in a shared directory, within a bound on the whole directory.

    Every call blocks, and one thread of a process writes. One small file, the *tally*, holds the
    bytes in use, and is the lock of all who add files. A file is counted before it is written and
    deletions are not, so a crash can only leave that count too high.
    """

    def __init__(
        self,
        path: Path,
        folder_name: str,
        max_bytes: int,
        *,
        older_folder_name: str | None = None,
        before_deleting: Callable[[Path], None] = lambda _: None,
    ) -> None:
        """The model's files of an older format are found too, if their folder is there by now.

        `before_deleting` is called for each of this model's files that this object deletes.
        """
        assert _FOLDER.fullmatch(folder_name)
        self.id = claim_directory(path)
        self.folder = path / folder_name
        self._folders = [self.folder]  # that hold this model's files
        if older_folder_name is not None and (path / older_folder_name).exists():
            self._folders.append(path / older_folder_name)
        self._before_deleting = before_deleting
        self.max_bytes = max_bytes
        self.used_bytes = 0  # by all models, as of this process's last write
        self._path = path
        self._has_counted = False
        self._pages = mmap.mmap(-1, PAGE_BYTES, mmap.MAP_PRIVATE)
        for folder in filter(Path.exists, self._folders):
            _check_private(folder)

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[tuple[io.BufferedReader, int]]:
        """Opens a file for reading, and yields it with its size.

        Its owner is checked too, since whoever can write a directory above this one can put another
        in its place.
        """
        with self._locate(name).open("rb") as file:
            facts = os.fstat(file.fileno())
            if facts.st_uid != os.geteuid():
                raise PermissionError(errno.EPERM, "It belongs to another user", file.name)
            yield file, facts.st_size

    def write(self, name: str, parts: Sequence[bytes | memoryview], used_ns: int) -> None:
        """Writes a file that appears whole or not at all. The files used longest ago make room."""
        size = sum(map(len, parts))
        pages = self._as_pages(parts, size)
        try:
            self._write(name, pages, size, used_ns)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            # The file system is full before the bound is reached. Make room, and try once more.
            used = self._shrink_to(self.max_bytes)
            self._has_counted = False
            self.used_bytes = self._shrink_to(min(used * _KEPT_SHARE, used - size))
            self._write(name, pages, size, used_ns)

    def touch(self, name: str, used_ns: int) -> None:
        """Records when a file was last used, if it is still there."""
        with contextlib.suppress(OSError):
            os.utime(self._locate(name), ns=(used_ns, used_ns))

    def list_own_names(self) -> list[str]:
        """Returns the names of this model's files, the one used last first."""
        files = []
        for folder in self._folders:
            for entry in _entries(folder, _FILE):
                with contextlib.suppress(FileNotFoundError):
                    files.append((entry.stat(follow_symlinks=False).st_mtime_ns, entry.name))
        return [name for _, name in sorted(files, reverse=True)]

    def list_all_files(self) -> Iterator[Path]:
        """Yields the files of every model and format, and those that are being written."""
        for folder in _entries(self._path, _FOLDER):
            yield from map(Path, _entries(Path(folder), _FILE))

    def delete(self, file: Path) -> bool:
        """Deletes a file. Returns False if another process has done that first."""
        if file.parent in self._folders:
            self._before_deleting(file)
        try:
            file.unlink()
        except FileNotFoundError:
            return False
        return True

    def clear(self) -> None:
        """Deletes this model's files."""
        for folder in self._folders:
            for entry in _entries(folder, _FILE):
                self.delete(Path(entry))
        self.recount()

    def recount(self) -> None:
        """Brings `used_bytes` up to date after deletions, and the tally with the next write."""
        self._has_counted = False
        self.used_bytes = self._shrink_to(self.max_bytes)

    def _locate(self, name: str) -> Path:
        """Returns the path of a file in the newest of this model's folders that may have it."""
        paths = [folder / name for folder in self._folders]
        return next(filter(Path.exists, paths[:-1]), paths[-1])

    def _write(self, name: str, pages: memoryview, size: int, used_ns: int) -> None:
        temporary = self.folder / f"{secrets.token_hex(16)}.tmp"
        try:
            self._reserve(temporary, size)
            with temporary.open("r+b", buffering=0) as file:
                _write_pages(file, pages)
                file.truncate(size)
            with _locked_tally(self._path):  # Else one who is counting could miss both names.
                os.utime(temporary, ns=(used_ns, used_ns))
                temporary.replace(self.folder / name)
        except OSError:
            temporary.unlink(missing_ok=True)
            raise

    def _as_pages(self, parts: Sequence[bytes | memoryview], size: int) -> memoryview:
        """Joins the parts in page-aligned memory, as direct writes need it."""
        if len(self._pages) < size:
            self._pages = mmap.mmap(-1, _on_disk(size), mmap.MAP_PRIVATE)
        pages = np.frombuffer(self._pages, np.uint8, _on_disk(size))
        start = 0
        for part in parts:  # NumPy copies without the GIL.
            pages[start : start + len(part)] = np.frombuffer(part, np.uint8)
            start += len(part)
        pages[size:] = 0
        return pages.data

    def _reserve(self, temporary: Path, size: int) -> None:
        """Creates the file at its full size, so that the next to count sees it."""
        for directory in (self._path, self.folder):  # Its user may delete the cache at any time.
            directory.mkdir(0o700, parents=True, exist_ok=True)
            _check_private(directory)
        with _locked_tally(self._path) as tally:
            room = self.max_bytes - _on_disk(size)
            text = os.pread(tally, _TALLY_DIGITS, 0)
            # A process trusts the tally only after it has counted the files itself once.
            is_known = self._has_counted and len(text) == _TALLY_DIGITS and text.isdigit()
            used = int(text) if is_known else self._shrink_to(self.max_bytes)
            if used > room:
                used = self._shrink_to(min(room, self.max_bytes * _KEPT_SHARE))
            if used > room:
                raise OSError(errno.EBUSY, "Files that are being written take all its room")
            self._has_counted = True
            self.used_bytes = used + _on_disk(size)
            os.pwrite(tally, b"%0*d" % (_TALLY_DIGITS, self.used_bytes), 0)
            file = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            try:
                os.ftruncate(file, _on_disk(size))
            finally:
                os.close(file)

    def _shrink_to(self, num_bytes: float) -> int:
        """Deletes the files that were used longest ago. Returns the bytes that are left."""
        files = []
        used = 0
        abandoned_before = time.time() - ABANDONED_AFTER_S
        for folder in _entries(self._path, _FOLDER):
            for entry in _entries(Path(folder), _FILE):
                with contextlib.suppress(FileNotFoundError):
                    facts = entry.stat(follow_symlinks=False)
                    size = _on_disk(facts.st_size)
                    if not entry.name.endswith(".tmp"):
                        files.append(_StoredFile(facts.st_mtime_ns, size, entry.path))
                    elif facts.st_mtime < abandoned_before:
                        Path(entry).unlink()
                        continue
                    used += size
        for file in sorted(files):
            if used <= num_bytes:
                break
            self.delete(Path(file.path))
            used -= file.size
        return used


def _write_pages(file: io.FileIO, pages: memoryview) -> None:
    """Writes past the page cache where that works. Filling it takes most of a write's CPU time."""
    if _O_DIRECT and len(pages) >= _LEAST_DIRECT_BYTES:
        with contextlib.suppress(OSError):  # An error that has another cause comes again below.
            fcntl.fcntl(file, fcntl.F_SETFL, _O_DIRECT)
            pages = pages[file.write(pages) :]
        fcntl.fcntl(file, fcntl.F_SETFL, 0)
    while pages:
        pages = pages[file.write(pages) :]


def _check_private(path: Path) -> None:
    """Raises `ConfigError` if another user could put files in a directory."""
    facts = path.stat()
    if facts.st_uid != os.geteuid():
        raise ConfigError(
            f"Option disk_cache_dir: {path} belongs to another user; name a new directory in it."
        )
    if facts.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise ConfigError(
            f"Option disk_cache_dir: other users can write to {path}, and so could change "
            "answers; give it mode 700."
        )


@contextlib.contextmanager
def _locked_tally(path: Path) -> Iterator[int]:
    """Locks the tally against every other writer, and yields its file descriptor."""
    tally = os.open(path / "warmfleet-usage", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(tally, fcntl.LOCK_EX)
        yield tally
    finally:
        os.close(tally)


def _entries(folder: Path, pattern: re.Pattern[str]) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return [entry for entry in entries if pattern.fullmatch(entry.name)]
    except (FileNotFoundError, NotADirectoryError):
        return []


def _on_disk(size: int) -> int:
    """Rounds a size up to whole pages."""
    return -(-size // PAGE_BYTES) * PAGE_BYTES
