"""Keeps a fleet's state outside the fleet's own processes, in Ray's key-value store.

That store is in Redis if Ray has one, and then it outlives Ray's head. Its keys are

    fleets/NAME/ID      the format version of the archive ID, which belongs to the fleet NAME
    archives/ID/...     the archive's entries

The ID tells a restarted supervisor, which resumes, from a new fleet under an old name.
"""

import contextlib
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from typing import Protocol, TypeVar

from ray.exceptions import RayError
from ray.experimental.internal_kv import internal_kv_get_gcs_client

from warmfleet.core.errors import StartupError, UnavailableError
from warmfleet.core.tasks import all_of

# Covers every entry: see `supervisor/desired.py` and `store/mirror.py` for what they hold.
FORMAT_VERSION = 2

_NAMESPACE = b"warmfleet"
_CALLS_AT_ONCE = 32

_T = TypeVar("_T")


class KeyValues(Protocol):
    """Is a key-value store. Its calls raise `UnavailableError` if it does not answer."""

    async def get(self, key: str) -> bytes | None: ...

    async def put(self, key: str, value: bytes) -> None: ...

    async def delete(self, key: str, is_prefix: bool = False) -> None: ...

    async def keys(self, prefix: str) -> list[str]: ...


class RayKeyValues:
    """Reaches the key-value store of the Ray cluster that this process is connected to.

    Calls have no timeout: a write that was given up could still land, on top of a later one.
    """

    def __init__(self) -> None:
        self._client = internal_kv_get_gcs_client()

    async def get(self, key: str) -> bytes | None:
        with _answering():
            value: bytes | None = await self._client.async_internal_kv_get(
                key.encode(), namespace=_NAMESPACE, timeout=None
            )
        return value

    async def put(self, key: str, value: bytes) -> None:
        with _answering():
            await self._client.async_internal_kv_put(
                key.encode(), value, overwrite=True, namespace=_NAMESPACE, timeout=None
            )

    async def delete(self, key: str, is_prefix: bool = False) -> None:
        with _answering():
            await self._client.async_internal_kv_del(
                key.encode(), del_by_prefix=is_prefix, namespace=_NAMESPACE, timeout=None
            )

    async def keys(self, prefix: str) -> list[str]:
        with _answering():
            found = await self._client.async_internal_kv_keys(
                prefix.encode(), namespace=_NAMESPACE, timeout=None
            )
        return [key.decode() for key in found]


@contextlib.contextmanager
def _answering() -> Iterator[None]:
    """Turns Ray's errors into an `UnavailableError`."""
    try:
        yield
    except RayError as error:
        raise UnavailableError("Ray's key-value store does not answer.") from error


class Archive:
    """Holds one fleet's entries. One write is atomic, but a call with several entries is not."""

    def __init__(self, key_values: KeyValues, fleet_name: str, archive_id: str) -> None:
        self.id = archive_id
        self._key_values = key_values
        self._fleet_name = fleet_name
        self._version_key = _versions_prefix(fleet_name) + archive_id
        self._prefix = f"archives/{archive_id}/"
        self._is_erased = False

    async def open(self) -> None:
        """Creates the archive, or checks that this release can read the one that is there.

        It also erases what earlier fleets of this name left because they were killed, not stopped.
        """
        for other in await archives_of(self._key_values, self._fleet_name):
            if other.id != self.id:
                await other.erase()
        version = await self._key_values.get(self._version_key)
        if version is None:
            await self._key_values.put(self._version_key, str(FORMAT_VERSION).encode())
        elif int(version) != FORMAT_VERSION:
            raise StartupError(
                f"The state of fleet {self._fleet_name!r} is stored in format {int(version)}, "
                f"but this release of warmfleet reads only format {FORMAT_VERSION}."
            )

    async def read(self, folder: str) -> dict[str, bytes]:
        """Returns the entries whose keys start with `folder`, under the rest of their keys."""
        prefix = self._prefix + folder
        keys = await self._key_values.keys(prefix)
        values = await _for_each(self._key_values.get, keys)
        return {
            key.removeprefix(prefix): value
            for key, value in zip(keys, values, strict=True)
            if value is not None
        }

    async def write(self, entries: Mapping[str, bytes]) -> None:
        """Writes entries, in no particular order."""

        async def put(key: str) -> None:
            if self._is_erased:
                raise UnavailableError("The fleet is stopping.")
            await self._key_values.put(self._prefix + key, entries[key])

        await _for_each(put, entries)

    async def delete(self, keys: Collection[str]) -> None:
        """Deletes entries. Those that are not there are ignored."""
        await _for_each(self._key_values.delete, [self._prefix + key for key in keys])

    async def erase(self) -> None:
        """Deletes every entry, and refuses further writes."""
        self._is_erased = True
        await self._key_values.delete(self._prefix, is_prefix=True)
        # Last, so that an erasure which is cut short can be found and finished.
        await self._key_values.delete(self._version_key)


async def archives_of(key_values: KeyValues, fleet_name: str) -> list[Archive]:
    """Returns the archives of all fleets that have had this name, and were not erased."""
    prefix = _versions_prefix(fleet_name)
    keys = await key_values.keys(prefix)
    return [Archive(key_values, fleet_name, key.removeprefix(prefix)) for key in keys]


def _versions_prefix(fleet_name: str) -> str:
    return f"fleets/{fleet_name}/"


async def _for_each(call: Callable[[str], Awaitable[_T]], keys: Collection[str]) -> list[_T]:
    """Makes the calls a batch at a time. If one fails, it raises only when none is in flight."""
    listed = list(keys)
    results: list[_T] = []
    for start in range(0, len(listed), _CALLS_AT_ONCE):
        results += await all_of(map(call, listed[start : start + _CALLS_AT_ONCE]))
    return results
