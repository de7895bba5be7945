"""Ray's key-value store as a dict, with faults on demand."""

import asyncio
import math

from warmfleet.controller.store.archive import Archive
from warmfleet.core.errors import UnavailableError


class DictKeyValues:
    """After `changes_left` puts and deletions, every further one fails, as after a crash."""

    def __init__(self):
        self.entries = {}
        self.changes_left = math.inf
        self.num_written_bytes = 0

    def archive(self, archive_id="first", fleet_name="fleet"):
        return Archive(self, fleet_name, archive_id)

    def holds(self, data):
        return any(data in value for value in self.entries.values())

    async def get(self, key):
        return self.entries.get(key)

    async def put(self, key, value):
        await self._change()
        self.entries[key] = value
        self.num_written_bytes += len(value)

    async def delete(self, key, is_prefix=False):
        await self._change()
        for each in await self.keys(key) if is_prefix else [key]:
            self.entries.pop(each, None)

    async def keys(self, prefix):
        return [key for key in reversed(self.entries) if key.startswith(prefix)]

    async def _change(self):
        await asyncio.sleep(0)
        self.changes_left -= 1
        if self.changes_left < 0:
            raise UnavailableError("The store does not answer.")
