"""Notices that a file was replaced or rewritten while it was being read."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from warmfleet.core.errors import ModelError


class FileStamp(NamedTuple):
    """What the file system says about one version of a file."""

    inode: int
    num_bytes: int
    modified_ns: int
    # A copy can restore the time of modification, as `cp -p` does, but never this one.
    changed_ns: int

    @staticmethod
    def of(file: Path | int) -> "FileStamp":
        """Returns the stamp of a path, or of an open file's descriptor."""
        found = os.stat(file)
        return FileStamp(found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


class FileChangedError(ModelError):
    @staticmethod
    def of(path: Path) -> "FileChangedError":
        if not os.path.exists(path):
            return FileChangedError(f"The file {path} is gone; it went while it was being read.")
        return FileChangedError(
            f"The file {path} changed while it was being read; try again once it has been written."
        )


@contextlib.contextmanager
def unchanged_files(paths: Iterable[Path]) -> Iterator[None]:
    """Raises `FileChangedError` if one of the files changes, appears or goes during the block."""
    before = {path: _stamp_if_present(path) for path in paths}

    def check() -> None:
        for path, stamp in before.items():
            if _stamp_if_present(path) != stamp:
                raise FileChangedError.of(path)

    try:
        yield
    except Exception:
        # A reader can fail in any way on a file that is half written, so name the real cause.
        check()
        raise
    check()


def _stamp_if_present(path: Path) -> FileStamp | None:
    try:
        return FileStamp.of(path)
    except OSError:
        return None
