"""Names and opens a batch file: a local path, or a URL that fsspec can open."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import infer_compression

from warmfleet.api.limits import MAX_MESSAGE_BYTES
from warmfleet.core.errors import ConfigError, WarmfleetError
from warmfleet.core.textfile import Line, one_object_a_line, read_lines

_SECRETS = re.compile(r"(?<=://)[^/@]*@|\?.*")  # a URL's password, and its signature


class Location:
    """Holds a file's file system and path, and a `name` with no secret in it for messages."""

    def __init__(self, given: str) -> None:
        is_url = "://" in given
        self.name = _SECRETS.sub("", given) if is_url else given
        with self.errors("open"):
            if is_url:
                self.fs, self.path = fsspec.url_to_fs(given)
            else:
                self.fs = LocalFileSystem()
                self.path = os.path.abspath(os.path.expanduser(given))
        self.local = Path(self.path) if isinstance(self.fs, LocalFileSystem) else None
        self.compression: str | None = infer_compression(self.name)

    def is_same(self, other: "Location") -> bool:
        """Tells whether two locations are one file, also through a link."""
        if self.local and other.local:
            return self.local.exists() and other.local.exists() and self.local.samefile(other.local)
        return bool(self.fs.protocol == other.fs.protocol and self.path == other.path)

    def lines(self) -> Iterator[Line]:
        """Yields the lines that are not blank, decompressed if the file's name calls for it."""
        with self.errors("read"):
            # fsspec asks a file for its size, which a pipe does not know.
            raw = self.local.open("rb") if self.local else self.fs.open(self.path, "rb")
            with raw, fsspec.compression.compr[self.compression](raw, mode="rb") as file:
                yield from one_object_a_line(read_lines(file, MAX_MESSAGE_BYTES), self.name)

    @contextmanager
    def errors(self, verb: str) -> Iterator[None]:
        """Turns any error in the block into a `ConfigError` that begins "Cannot `verb`"."""
        try:
            yield
        except WarmfleetError:
            raise
        except FileNotFoundError:
            raise ConfigError(f"Cannot {verb} {self.name}: no such file or folder.") from None
        except Exception as error:  # Each store's library has error types of its own.
            reason = _SECRETS.sub("", str(getattr(error, "strerror", None) or error)).rstrip(".")
            raise ConfigError(f"Cannot {verb} {self.name}: {reason}.") from None
