"""What a detached fleet's supervisor must know again when Ray restarts it.

It is in the store of Ray's head, and so outlives the head only with Ray's fault tolerance.
"""

import asyncio
import pickle
from dataclasses import dataclass, field, replace
from typing import Any

import ray
from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_get, _internal_kv_put

from warmfleet.core.options import EngineOptions
from warmfleet.core.spec import FleetSpec
from warmfleet.rpc.channels import Credentials

_NAMESPACE = "warmfleet"


@dataclass(frozen=True, slots=True)
class FleetRecord:
    credentials: Credentials  # with which the gateways go on
    size: int
    spec: FleetSpec | None = None
    updated: EngineOptions | None = None
    # What each name of `--lora-modules` last stood for: a digest, or None once it was unloaded.
    modules: dict[str, str | None] = field(default_factory=dict)


class RecordKeeper:
    """Stores nothing for a fleet that is not `durable`."""

    def __init__(self, first: FleetRecord, durable: bool = False) -> None:
        self._key = str(ray.get_runtime_context().get_actor_id()) if durable else None
        stored = self._key and _internal_kv_get(self._key, namespace=_NAMESPACE)
        self.is_resumed = bool(stored)
        self.record: FleetRecord = pickle.loads(stored) if stored else first
        self._writing = asyncio.Lock()
        self._store(self.record)

    async def write(self, **changes: Any) -> None:
        """Returns once they are stored."""
        async with self._writing:
            record = replace(self.record, **changes)
            if self._key and record != self.record:
                await asyncio.to_thread(self._store, record)
            self.record = record

    async def erase(self) -> None:
        async with self._writing:
            key, self._key = self._key, None
            if key:
                await asyncio.to_thread(_internal_kv_del, key, namespace=_NAMESPACE)

    def _store(self, record: FleetRecord) -> None:
        if self._key:
            _internal_kv_put(self._key, pickle.dumps(record), namespace=_NAMESPACE)
