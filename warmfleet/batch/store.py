"""What the output needs of the place that it is in, and a local file as such a place."""

import fcntl
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from warmfleet.batch.location import Location
from warmfleet.batch.records import Record, read_records
from warmfleet.core.errors import ConfigError

STATE_SUFFIX = ".state.json"


class SecondWriterError(ConfigError):
    def __init__(self, name: str) -> None:
        super().__init__(f"Another job is writing to {name}.")


class Store(Protocol):
    """Belongs to one job from its construction until `close`. Changes nothing before `begin`."""

    def is_empty(self) -> bool: ...

    def read_state(self) -> bytes | None: ...

    def recover(self) -> Iterator[Record]:
        """What earlier runs finished."""

    def begin(self, state: bytes | None) -> None:
        """With a new job's state it drops every record; with None, all but the recovered ones."""

    def replace_state(self, state: bytes) -> None:
        """Keeps the records. A kill meanwhile leaves either the old state or the new one."""

    def append(self, data: bytes) -> None: ...

    def finish(self) -> None:
        """Makes the output whole and durable."""

    def close(self) -> None: ...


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
        self._is_needless = not self._path.exists()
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
        self._is_needless = False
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
            data = data[self._file.write(data) :]

    def finish(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        if self._is_needless:
            self._path.unlink(missing_ok=True)
        self._file.close()


def _write_durably(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
