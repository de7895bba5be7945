"""Keeps pinned prompts on workers. It has their tokens, to compute again what a worker loses."""

import asyncio
import contextlib
import hashlib
import math
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from warmfleet.cache.hashing import chain_root, hash_blocks
from warmfleet.core.errors import InvalidRequestError, UnavailableError
from warmfleet.core.spec import FleetSpec
from warmfleet.core.tasks import wait_for_event
from warmfleet.messages.generation import Keep, Submission, tenant_number
from warmfleet.messages.pins import MAX_PINNED_PROMPTS, MAX_PINNED_TOKENS, Pin

CHECK_S = 1.0
RETRY_CHECKS = 10  # after no worker had room
_ANSWER_S = 10.0


class PinHolder(Protocol):
    """A worker. Its calls raise `UnavailableError` if it has gone."""

    async def pin(self, submission: Submission) -> str | None:
        """Computes the prompt and holds it, or says why it cannot."""

    async def keep_pins(self, wanted: set[str]) -> set[str]: ...


@dataclass(eq=False, slots=True)
class _PinnedPrompt:
    name: str
    submission: Submission
    worker: int | None = None  # that has it, or is computing it
    is_warm: bool = False
    checks_to_wait: float = math.inf  # before it is placed again


class PinKeeper:
    def __init__(self, ready_workers: Callable[[], Mapping[int, PinHolder]]) -> None:
        self._ready_workers = ready_workers
        self._pins: dict[str, dict[str, list[_PinnedPrompt]]] = {}  # by tenant and id
        self._changed = asyncio.Event()
        self._placing = asyncio.Lock()  # One prompt at a time, so that tenants take turns.
        self._updated: FleetSpec | None = None

    async def pin(self, tenant: str, submissions: Sequence[Submission]) -> Pin:
        """Returns once every prompt is warm. If one cannot be, none is kept."""
        unique = {
            hashlib.sha256(_root(b"", tenant, s) + s.prompt.tobytes()).digest(): s
            for s in submissions
        }
        pin_id = "pin_" + hashlib.sha256(b"".join(sorted(unique))).hexdigest()[:16]
        if pin_id in self._pins.get(tenant, ()):
            return _describe(pin_id, self._pins[tenant][pin_id])
        prompts = []
        for number, each in enumerate(unique.values()):
            keep = Keep(tenant_number(tenant), pin=f"{pin_id}/{number}")
            prompts.append(_PinnedPrompt(keep.pin, self._current(tenant, replace(each, keep=keep))))
        self._check_bounds(tenant, prompts)
        self._pins.setdefault(tenant, {})[pin_id] = prompts
        self._changed.set()
        try:
            for prompt in prompts:
                refusal = await self._place(prompt)
                if self._pins.get(tenant, {}).get(pin_id) is not prompts:
                    raise UnavailableError("The pin was removed while it was being computed.")
                if refusal is not None:
                    raise InvalidRequestError("prompts", refusal)
        except BaseException:
            if self._pins.get(tenant, {}).get(pin_id) is prompts:
                await self.unpin(tenant, pin_id)
            self._changed.set()  # A worker may have taken a prompt since.
            raise
        return _describe(pin_id, prompts)

    async def unpin(self, tenant: str, pin_id: str) -> None:
        if self._pins.get(tenant, {}).pop(pin_id, None) is None:
            raise InvalidRequestError("id", f"there is no pin {pin_id[:40]!r}.")
        if not self._pins[tenant]:
            del self._pins[tenant]
        await self._compare()

    def pins(self, tenant: str) -> tuple[Pin, ...]:
        return tuple(_describe(*entry) for entry in self._pins.get(tenant, {}).items())

    async def run(self) -> None:
        while True:
            self._changed.clear()
            if await self._compare() and not self._pins:
                await self._changed.wait()
            for prompt in self._prompts():
                prompt.checks_to_wait -= prompt.worker is None
                if prompt.worker is None and prompt.checks_to_wait <= 0:
                    with contextlib.suppress(UnavailableError):
                        await self._place(prompt)
            await wait_for_event(self._changed, CHECK_S)

    @contextlib.asynccontextmanager
    async def rehashed(self, spec: FleetSpec) -> AsyncIterator[None]:
        """Nothing is computed during the block. After it everything is, with the new weights."""
        async with self._placing:
            self._updated = spec
            for tenant, pins in list(self._pins.items()):
                for prompt in (each for pin in pins.values() for each in pin):
                    prompt.submission = self._current(tenant, prompt.submission)
                    if prompt.is_warm:
                        prompt.worker, prompt.is_warm, prompt.checks_to_wait = None, False, 0
                await asyncio.sleep(0)
            yield
        self._changed.set()

    def _current(self, tenant: str, submission: Submission) -> Submission:
        if (spec := self._updated) is None or spec.num_updates == submission.num_updates:
            return submission
        root = _root(spec.digest(), tenant, submission)
        hashes = hash_blocks(root, submission.prompt, spec.block_size)
        return replace(submission, root=root, hashes=hashes, num_updates=spec.num_updates)

    def _prompts(self) -> list[_PinnedPrompt]:
        return [each for pins in self._pins.values() for pin in pins.values() for each in pin]

    def _check_bounds(self, tenant: str, more: list[_PinnedPrompt]) -> None:
        prompts = [each for pin in self._pins.get(tenant, {}).values() for each in pin] + more
        num_tokens = sum(len(each.submission.prompt) for each in prompts)
        if len(prompts) > MAX_PINNED_PROMPTS or num_tokens > MAX_PINNED_TOKENS:
            raise InvalidRequestError(
                "prompts",
                f"would make {len(prompts)} pinned prompts of {num_tokens} tokens, but a tenant "
                f"may have {MAX_PINNED_PROMPTS} of {MAX_PINNED_TOKENS} in all.",
            )

    async def _compare(self) -> bool:
        """Tells each worker what to keep, and learns what it has lost. True if all answered."""
        workers, prompts = self._ready_workers(), self._prompts()
        warm = [each for each in prompts if each.is_warm]

        async def ask(slot: int) -> set[str] | None:
            wanted = {each.name for each in self._prompts() if each.worker == slot}
            with contextlib.suppress(UnavailableError, TimeoutError):
                async with asyncio.timeout(_ANSWER_S):
                    return await workers[slot].keep_pins(wanted)
            return None

        held = dict(zip(workers, await asyncio.gather(*map(ask, workers)), strict=True))
        for prompt in warm:
            names = held.get(-1 if prompt.worker is None else prompt.worker, set())
            if prompt.is_warm and names is not None and prompt.name not in names:
                prompt.worker, prompt.is_warm, prompt.checks_to_wait = None, False, 0
        return None not in held.values()

    async def _place(self, prompt: _PinnedPrompt) -> str | None:
        """Tries the workers in turn. Returns the reason if none has room."""
        refusal = None
        async with self._placing:
            prompt.checks_to_wait = RETRY_CHECKS
            workers = self._ready_workers()
            for slot in self._rank(prompt, list(workers)):
                prompt.worker = slot
                with contextlib.suppress(UnavailableError):
                    if (refusal := await workers[slot].pin(prompt.submission)) is None:
                        prompt.is_warm = True
                        return None
            prompt.worker = None
        if refusal is None:
            prompt.checks_to_wait = 0
            raise UnavailableError("No worker is ready to compute the prompts.")
        return refusal

    def _rank(self, prompt: _PinnedPrompt, slots: list[int]) -> list[int]:
        """Those that hold most of it for another pin come first, then those with the least."""
        hashes = prompt.submission.hashes[:, 0]
        shared, load = dict.fromkeys(slots, 0), dict.fromkeys(slots, 0)
        for other in self._prompts():
            if other.worker in load and other.is_warm:
                theirs = other.submission.hashes[: len(hashes), 0]
                load[other.worker] += len(other.submission.hashes)
                if len(theirs) and theirs[0] == hashes[0]:
                    count = int(np.count_nonzero(theirs == hashes[: len(theirs)]))
                    shared[other.worker] = max(shared[other.worker], count)
        return sorted(slots, key=lambda slot: (-shared[slot], load[slot]))


def _root(spec_digest: bytes, tenant: str, submission: Submission) -> bytes:
    return chain_root(spec_digest, tenant, submission.salt, submission.adapter)


def _describe(pin_id: str, prompts: list[_PinnedPrompt]) -> Pin:
    num_tokens = sum(len(each.submission.prompt) for each in prompts)
    return Pin(pin_id, len(prompts), num_tokens, sum(each.is_warm for each in prompts))
