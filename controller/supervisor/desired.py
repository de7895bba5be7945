"""What a fleet should hold: its size, weights, adapters and pins.

Every change to any of them is written here before its caller is answered. A detached fleet keeps it
in an archive, from which a restarted supervisor resumes. The entries are

    desired/fleet                    the `FleetRecord`, as JSON
    desired/adapters/DIGEST/NUMBER   a chunk of an adapter; `--lora-memory-gb` bounds them all
    desired/pins/TENANT/ID           a line of JSON with any images, then the tokens (`PinBudget`)
    desired/model/PATH               a config or tokenizer file of the fleet's first model

The record says which adapters and files count. So it is written after them and replaced before they
are deleted, and a crash leaves at worst entries that nothing names.
"""

import asyncio
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pydantic import ConfigDict, TypeAdapter

from warmfleet.controller.store.archive import Archive
from warmfleet.controller.supervisor.pin_prompts import PinRecord, PromptRecord
from warmfleet.core.options import EngineOptions
from warmfleet.core.ownership import PastForget, number_of
from warmfleet.core.spec import FleetSpec
from warmfleet.wire.channels import Credentials
from warmfleet.wire.generation import ImageSpan
from warmfleet.wire.lora import AdapterInfo

CHUNK_BYTES = 8 * 2**20  # An adapter can be larger than Ray's messages and Redis's values.

_FLEET = "desired/fleet"
_ADAPTERS = "desired/adapters/"
_PINS = "desired/pins/"
_MODEL = "desired/model/"
_STORED_TOKEN = np.dtype("<i4")


@dataclass(frozen=True, slots=True)
class FleetRecord:
    """Holds the small part of the desired state, which is stored in one atomic write."""

    credentials: Credentials  # kept, so that gateways can go on with a restarted fleet
    size: int  # in workers
    spec: FleetSpec | None = None
    updated: EngineOptions | None = None  # the options that load the last update's weights
    adapters: tuple[AdapterInfo, ...] = ()
    added_modules: frozenset[str] = frozenset()  # the names of `--lora-modules` that were loaded
    model_files: tuple[str, ...] = ()  # their paths
    forgets: tuple[PastForget, ...] = ()  # the oldest first


_RECORD_JSON = TypeAdapter(FleetRecord)
_IMAGES_JSON = TypeAdapter(
    tuple[ImageSpan, ...], config=ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
)


@dataclass(frozen=True, slots=True)
class Resumed:
    """Holds the large entries that an earlier supervisor left, for the parts that keep them."""

    adapter_contents: dict[str, bytes]  # by digest
    pins: list[PinRecord]


class DesiredState:
    """Stores what a fleet should hold. Without an archive, it only keeps the record in memory."""

    def __init__(self, first: FleetRecord, archive: Archive | None = None) -> None:
        self.record = first
        # The first model's config and tokenizer, by path, unless the hub has them.
        self.model_files: dict[str, bytes] = {}
        self._archive = archive
        self._chunk_keys: dict[str, list[str]] = {}  # of each archived adapter, by its digest
        self._writing = asyncio.Lock()

    async def resume(self) -> Resumed | None:
        """Takes over the archived state. For a new fleet it archives the first record instead."""
        archive = self._archive
        if archive is None:
            return None
        stored = (await archive.read(_FLEET)).get("")
        if stored is None:
            await archive.write({_FLEET: _RECORD_JSON.dump_json(self.record)})
            return None
        self.record = _RECORD_JSON.validate_json(stored)
        files = await archive.read(_MODEL)
        self.model_files = {path: files[path] for path in self.record.model_files}
        adapter_contents = await self._read_adapters(archive)
        pin_entries = await archive.read(_PINS)
        return Resumed(adapter_contents, [_decode_pin(entry) for entry in pin_entries.values()])

    async def write(self, **changes: Any) -> None:
        """Changes fields of the record. They show in `record` only once they are stored."""
        async with self._writing:
            await self._replace_record(replace(self.record, **changes))

    async def write_first_spec(self, spec: FleetSpec) -> None:
        """Stores the first worker's spec, unless the record has one, which may be a later one."""
        async with self._writing:
            if self.record.spec is None:
                await self._replace_record(replace(self.record, spec=spec))

    async def write_joined_spec(self, first: FleetSpec, joining: FleetSpec) -> None:
        """Adds a worker's way of rounding to the record's spec, or to `first` if it has none."""
        async with self._writing:
            joined = (self.record.spec or first).joined_by(joining)
            await self._replace_record(replace(self.record, spec=joined))

    async def write_adapter_content(self, digest: str, packed: bytes) -> None:
        """Stores what an adapter holds. Call it before the record names the adapter."""
        if self._archive is None or any(each.digest == digest for each in self.record.adapters):
            return
        starts = range(0, len(packed), CHUNK_BYTES)
        keys = [f"{_ADAPTERS}{digest}/{number:06}" for number in range(len(starts))]
        self._chunk_keys[digest] = keys
        for key, start in zip(keys, starts, strict=True):
            await self._archive.write({key: packed[start : start + CHUNK_BYTES]})

    async def delete_unnamed_adapters(self) -> None:
        """Deletes the content of the adapters that the record does not name."""
        named = {each.digest for each in self.record.adapters}
        for digest in self._chunk_keys.keys() - named:
            assert self._archive is not None
            await self._archive.delete(self._chunk_keys[digest])
            del self._chunk_keys[digest]

    async def write_model_files(self, files: Mapping[str, bytes]) -> None:
        """Stores the first model's config and tokenizer, which later weights are served with."""
        self.model_files = dict(files)  # Workers can use them even if the archive fails.
        if self._archive is not None:
            await self._archive.write({_MODEL + path: data for path, data in files.items()})
        await self.write(model_files=tuple(files))

    async def write_pin(self, pin: PinRecord) -> None:
        """Stores a pin's prompts, so that a restarted supervisor computes them again."""
        if self._archive is not None:
            await self._archive.write({_pin_key(pin): _encode_pin(pin)})

    async def delete_pin(self, pin: PinRecord) -> None:
        """Deletes a stored pin."""
        if self._archive is not None:
            await self._archive.delete([_pin_key(pin)])

    async def _replace_record(self, record: FleetRecord) -> None:
        if self._archive is not None and record != self.record:
            await self._archive.write({_FLEET: _RECORD_JSON.dump_json(record)})
        self.record = record

    async def _read_adapters(self, archive: Archive) -> dict[str, bytes]:
        """Returns the named adapters' content by digest, and deletes any other content."""
        chunks = await archive.read(_ADAPTERS)
        for name in sorted(chunks):
            digest = name.partition("/")[0]
            self._chunk_keys.setdefault(digest, []).append(_ADAPTERS + name)
        await self.delete_unnamed_adapters()
        # Each chunk is let go once it is joined, so that the adapters are not in memory twice.
        return {
            digest: b"".join(chunks.pop(key.removeprefix(_ADAPTERS)) for key in keys)
            for digest, keys in self._chunk_keys.items()
        }


def _pin_key(pin: PinRecord) -> str:
    return f"{_PINS}{number_of(pin.tenant)}/{pin.id}"


def _encode_pin(pin: PinRecord) -> bytes:
    prompts = [
        [
            len(each.tokens),
            each.salt,
            each.adapter_name,
            *_IMAGES_JSON.dump_python(each.images, mode="json"),
        ]
        for each in pin.prompts
    ]
    header = {"tenant": pin.tenant, "id": pin.id, "number": pin.number, "prompts": prompts}
    tokens = [each.tokens.astype(_STORED_TOKEN).tobytes() for each in pin.prompts]
    return b"".join([json.dumps(header).encode(), b"\n", *tokens])


def _decode_pin(entry: bytes) -> PinRecord:
    line, _, data = entry.partition(b"\n")
    header = json.loads(line)
    tokens = np.frombuffer(data, _STORED_TOKEN).astype(np.int32)
    prompts = []
    start = 0
    for num_tokens, salt, adapter_name, *stored_images in header["prompts"]:
        images = _IMAGES_JSON.validate_python(stored_images)
        prompts.append(PromptRecord(tokens[start : start + num_tokens], salt, adapter_name, images))
        start += num_tokens
    return PinRecord(
        tenant=header["tenant"], id=header["id"], number=header["number"], prompts=tuple(prompts)
    )
