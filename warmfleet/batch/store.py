"""Stores a job's records and its state: in a local file, or in an object store."""

import contextlib
import fcntl
import itertools
import os
import secrets
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

from warmfleet.batch.location import Location
from warmfleet.batch.records import Record, read_records
from warmfleet.core.errors import ConfigError

STATE_SUFFIX = ".state.json"

# For an object store.
UPLOAD_EVERY_S = 5.0
LEASE_S = 30.0
_CHUNK_BYTES = 8 * 2**20


class SecondWriterError(ConfigError):
    """Another job that is still alive holds the output."""

    def __init__(self, name: str) -> None:
        super().__init__(f"Another job is writing to {name}.")


class Store(Protocol):
    """Holds an output for one job, from its construction until `close`.

    It changes nothing of the output before `begin`.
    """

    def is_empty(self) -> bool:
        """Tells whether earlier runs have left nothing."""

    def read_state(self) -> bytes | None:
        """Returns the content of the state file, or None if there is none."""

    def recover(self) -> Iterator[Record]:
        """Yields the records that earlier runs finished."""

    def begin(self, state: bytes | None) -> None:
        """Prepares to append. A new job's `state` drops every record; None keeps the recovered."""

    def replace_state(self, state: bytes) -> None:
        """Replaces the state, and keeps the records. A kill leaves the old state or the new one."""

    def append(self, data: bytes) -> None:
        """Adds one record."""

    def finish(self) -> None:
        """Makes the output whole and durable."""

    def close(self) -> None:
        """Lets another job have the output."""


class FileStore:
    """Appends to a local file. The system drops its lock when the job ends, however it ends."""

    def __init__(self, location: Location) -> None:
        assert location.local
        self._name = location.name
        self._path = location.local.resolve()
        self._state = Path(f"{self._path}{STATE_SUFFIX}")
        self._kept_bytes = 0
        if location.local.exists() and not location.local.is_file():
            raise ConfigError(f"The output {self._name} must be a regular file.")
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._remove_on_close = not self._path.exists()  # until `begin`: leave no empty file
        self._file = self._path.open("ab", buffering=0)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.fstat(self._file.fileno()).st_nlink:  # its last holder has just removed it
                raise BlockingIOError
        except BlockingIOError:
            self._file.close()
            raise SecondWriterError(self._name) from None

    def is_empty(self) -> bool:
        return self._path.stat().st_size == 0

    def read_state(self) -> bytes | None:
        return self._state.read_bytes() if self._state.exists() else None

    def recover(self) -> Iterator[Record]:
        with self._path.open("rb") as file:
            for record in read_records(file, self._name):
                self._kept_bytes += len(record.data)
                yield record

    def begin(self, state: bytes | None) -> None:
        self._remove_on_close = False
        self._file.truncate(self._kept_bytes if state is None else 0)
        if state is not None:
            os.fsync(self._file.fileno())  # No old record may be found under the new state.
            _write_durably(self._state, state)

    def replace_state(self, state: bytes) -> None:
        draft = Path(f"{self._state}.new")
        _write_durably(draft, state)
        draft.replace(self._state)

    def append(self, data: bytes) -> None:
        while data:
            num_written = self._file.write(data)
            data = data[num_written:]

    def finish(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        if self._remove_on_close:
            self._path.unlink(missing_ok=True)
        self._file.close()


def _write_durably(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


class PartsStore:
    """Writes to an object store, which can neither append nor lock.

    New records go up as parts, in the folder `OUTPUT.parts`, and the end of a run joins them. A job
    holds the output by rewriting a lease in that folder. Another job watches that lease: if it
    changes, its holder is alive. So no two clocks are ever compared.
    """

    def __init__(self, location: Location, say: Callable[[str], None]) -> None:
        self._location = location
        self._fs = location.fs
        self._folder = f"{location.path}.parts"
        self._writer = secrets.token_hex(8)
        self._lease = f"{self._folder}/lease-{self._writer}"
        self._numbers = itertools.count()
        self._unsent: list[bytes] = []
        self._failure: Exception | None = None
        self._uploading = threading.Lock()
        self._closing = threading.Event()
        self._take_lease(say)
        # Every record so far, from which `finish` writes the whole output.
        self._joined = tempfile.TemporaryFile()  # noqa: SIM115 (lives until `close`)
        self._thread = threading.Thread(target=self._keep_uploading, daemon=True)
        self._thread.start()

    def is_empty(self) -> bool:
        return not any(self._fs.size(path) for path in self._sources())

    def read_state(self) -> bytes | None:
        return self._read(self._location.path + STATE_SUFFIX)

    def recover(self) -> Iterator[Record]:
        seen = set()  # A kill during a join leaves records in both the output and the parts.
        for path in self._sources():
            with tempfile.TemporaryFile() as copy:  # Remote files are slow to read by the line.
                with self._fs.open(path, "rb") as file:
                    shutil.copyfileobj(file, copy, _CHUNK_BYTES)
                copy.seek(0)
                for record in read_records(copy, self._location.name):
                    if record.row not in seen:
                        seen.add(record.row)
                        self._joined.write(record.data)
                        yield record

    def begin(self, state: bytes | None) -> None:
        if state is not None:
            self._remove(self._sources())
            self._joined.seek(0)
            self._joined.truncate()
            self.replace_state(state)

    def replace_state(self, state: bytes) -> None:
        self._fs.pipe_file(self._location.path + STATE_SUFFIX, state)

    def append(self, data: bytes) -> None:
        if self._failure:
            raise self._failure
        self._joined.write(data)
        self._unsent.append(data)

    def finish(self) -> None:
        self._upload()
        if parts := self._list("part-"):
            self._joined.seek(0)
            with self._fs.open(self._location.path, "wb") as file:
                shutil.copyfileobj(self._joined, file, _CHUNK_BYTES)
            self._remove(parts)

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self._joined.close()
        # What does not go up now is run again, and a lease that stays behind runs out.
        with contextlib.suppress(Exception):
            self._upload()
            self._remove([self._lease])
            if not self._list(""):
                self._fs.rmdir(self._folder)

    def _take_lease(self, say: Callable[[str], None]) -> None:
        """Writes this job's lease, and removes those of others once they prove to be dead."""
        try:
            self._fs.pipe_file(self._lease, b"new")
        except FileNotFoundError:
            self._make_folder()
            self._fs.pipe_file(self._lease, b"new")
        try:
            paths = [path for path in self._list("lease-") if not path.endswith(self._writer)]
            others = {path: self._read(path) for path in paths}
            if others:
                purpose = "to see whether the output's last writer is alive"
                say(f"Waiting up to {LEASE_S:g} s {purpose}.")
                self._watch(others)
            self._upload()
            self._remove(list(others))
        except BaseException:
            self._remove([self._lease])
            raise

    def _make_folder(self) -> None:
        """Makes the parts' folder, in a store that has real folders.

        Asked for a folder, S3 would create its bucket too, so a missing bucket is refused first.
        """
        bucket, slash, _ = self._folder.partition("/")
        if bucket and slash and not self._fs.exists(bucket):
            raise ConfigError(f"Cannot write {self._location.name}: there is no bucket {bucket}.")
        self._fs.makedirs(self._folder, exist_ok=True)

    def _watch(self, leases: dict[str, bytes | None]) -> None:
        """Raises `SecondWriterError` if any of these leases changes within `LEASE_S`."""
        deadline_s = time.monotonic() + LEASE_S
        while time.monotonic() < deadline_s:
            time.sleep(UPLOAD_EVERY_S / 5)
            if any(self._read(path) != seen for path, seen in leases.items()):
                raise SecondWriterError(self._location.name)

    def _keep_uploading(self) -> None:
        """Uploads at intervals, in its own thread. The next `append` raises a lasting failure."""
        last_success_s = time.monotonic()
        while not self._closing.wait(UPLOAD_EVERY_S):
            try:
                self._upload()
                last_success_s = time.monotonic()
            except Exception as error:  # It may pass, and the records wait for the next try.
                is_late = time.monotonic() - last_success_s > LEASE_S
                if is_late or isinstance(error, SecondWriterError):
                    self._failure = error
                    return

    def _upload(self) -> None:
        """Renews the lease, and sends the new records as one part."""
        with self._uploading:
            if self._read(self._lease) is None:  # Another job took this one for dead.
                raise SecondWriterError(self._location.name)
            number = next(self._numbers)
            self._fs.pipe_file(self._lease, b"%d" % number)
            # A copy, because the job's thread appends meanwhile.
            if records := self._unsent.copy():
                path = f"{self._folder}/part-{self._writer}-{number:08d}.jsonl"
                self._fs.pipe_file(path, b"".join(records))
                del self._unsent[: len(records)]

    def _sources(self) -> list[str]:
        """Returns the paths that may hold records: the output, then its parts."""
        parts = self._list("part-")
        output = self._location.path
        return [output, *parts] if self._fs.exists(output) else parts

    def _list(self, prefix: str) -> list[str]:
        """Returns the paths in the parts' folder whose names begin with `prefix`, sorted."""
        self._fs.invalidate_cache()
        paths: list[str] = self._fs.find(self._folder)
        return sorted(path for path in paths if path.rpartition("/")[2].startswith(prefix))

    def _read(self, path: str) -> bytes | None:
        """Returns a file's present content, or None if it does not exist."""
        self._fs.invalidate_cache()
        try:
            return bytes(self._fs.cat_file(path))
        except FileNotFoundError:
            return None

    def _remove(self, paths: list[str]) -> None:
        for path in paths:  # `rm` would take brackets in a name for a pattern.
            with contextlib.suppress(FileNotFoundError):
                self._fs.rm_file(path)
