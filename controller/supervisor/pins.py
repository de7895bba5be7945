"""Keeps the tenants' pins warm, by computing again whatever is lost or out of date.

A prompt is warm only if a worker holds it for the fleet's present weights, and for what its
adapter's name means now. So a weight update or a replaced adapter needs no handling of its own:
the prompts stop being warm, as if their worker had died.
"""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from warmfleet.controller.supervisor.pin_prompts import (
    PinBudget,
    PinRecord,
    PromptRecord,
    pin_id_of,
)
from warmfleet.controller.supervisor.pin_workers import PinHolder, PinPlace, PinWorkers
from warmfleet.core.errors import (
    InvalidRequestError,
    UnavailableError,
    UnknownModelError,
    WarmfleetError,
)
from warmfleet.core.ownership import ForgetOrder, Owner
from warmfleet.core.spec import FleetSpec
from warmfleet.core.tasks import Tasks
from warmfleet.wire.generation import Submission
from warmfleet.wire.lora import AdapterInfo
from warmfleet.wire.status import Pin

RETRY_CHECKS = 10  # calls of `reconcile` that a pin sits out after no worker had room
_ANSWER_S = 10.0  # the longest that a check waits for a worker
_MAX_PASSES = 3  # over a pin whose earlier prompts are lost while its later ones are computed

_log = logging.getLogger(__name__)


class PinStorage(Protocol):
    """Is where granted pins are stored: the desired state."""

    async def write_pin(self, pin: PinRecord) -> None: ...

    async def delete_pin(self, pin: PinRecord) -> None: ...


@dataclass(eq=False, slots=True)
class _KeptPrompt:
    """Holds a pinned prompt, and where it is."""

    record: PromptRecord
    submission: Submission | None  # as it was last hashed; None after a restart
    place: PinPlace | None = None


@dataclass(eq=False, slots=True)
class _KeptPin:
    """Holds a pin, and how far its computing has got."""

    record: PinRecord
    prompts: list[_KeptPrompt]
    is_granted: bool  # It has been warm once, and is stored. Until then a failure removes it.
    # Computes the cold prompts. Every caller who asks for the pin meanwhile gets its outcome.
    warming: asyncio.Task[WarmfleetError | None] | None = None
    checks_to_wait: int = 0  # before it is tried again


@dataclass(slots=True)
class _TenantPins:
    """Holds one tenant's pins."""

    by_id: dict[str, _KeptPin] = field(default_factory=dict)
    # A tenant has one prompt in the workers' queue at a time, so that tenants take turns.
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)


class PinKeeper:
    """Grants and ends pins, and keeps their prompts on the workers.

    `spec` gives the fleet's present weights, and `adapters` its adapters by name.
    """

    def __init__(
        self,
        ready_workers: Callable[[], Mapping[int, PinHolder]],
        spec: Callable[[], FleetSpec | None] = lambda: None,
        adapters: Callable[[], Mapping[str, AdapterInfo]] = dict,
        storage: PinStorage | None = None,
    ) -> None:
        self._ready_workers = ready_workers
        self._spec = spec
        self._adapters = adapters
        self._storage = storage
        self._workers = PinWorkers(ready_workers)
        self._tenants: dict[str, _TenantPins] = {}
        self._budget = PinBudget()
        self._numbers = itertools.count()
        self._storing = asyncio.Lock()  # A pin's write and its deletion must not cross.
        self._tasks = Tasks()

    def restore(self, records: Collection[PinRecord]) -> None:
        """Takes over the pins of an earlier supervisor. All their prompts are cold."""
        for record in sorted(records, key=lambda each: each.number):
            prompts = [_KeptPrompt(each, submission=None) for each in record.prompts]
            self._add(_KeptPin(record, prompts, is_granted=True))
            self._numbers = itertools.count(record.number + 1)

    async def pin(
        self, tenant: str, submissions: Sequence[Submission], adapter_names: Sequence[str] = ()
    ) -> Pin:
        """Returns once every prompt is warm. If one of a new pin cannot be, none is kept.

        `adapter_names` has the name under which each submission asked for its adapter, if any did.
        """
        prompts: dict[bytes, _KeptPrompt] = {}
        names = adapter_names or [""] * len(submissions)
        for submission, name in zip(submissions, names, strict=True):
            record = PromptRecord(submission.prompt, submission.salt, name, submission.images)
            prompts[record.identity(tenant)] = _KeptPrompt(record, submission)
        pin_id = pin_id_of(prompts)
        if self._find(tenant, pin_id) is not None:
            await self._workers.check(_ANSWER_S)  # What was warm may have been lost since.
        pin = self._find(tenant, pin_id)
        if pin is not None and len(pin.prompts) < len(prompts):  # Some of them were forgotten.
            await self._remove(pin)
            pin = self._find(tenant, pin_id)
        if pin is None:
            records = tuple(each.record for each in prompts.values())
            pin_record = PinRecord(tenant, pin_id, next(self._numbers), records)
            self._budget.check(pin_record)
            pin = _KeptPin(pin_record, list(prompts.values()), is_granted=False)
            self._add(pin)
        warming = self._start_warming(pin)
        # With `await warming`, a caller who leaves would cancel it for the others.
        await asyncio.wait([warming])
        if warming.cancelled():
            raise UnavailableError("The pin was removed while it was being computed.")
        error = warming.result()
        if error is not None:
            raise error
        return self._describe(pin, self._ready_workers())

    async def unpin(self, tenant: str, pin_id: str) -> None:
        """Ends a pin, and tells the workers to let its blocks go."""
        pin = self._find(tenant, pin_id)
        if pin is None or not await self._remove(pin):
            raise InvalidRequestError("id", f"there is no pin {pin_id[:40]!r}.")
        await self._workers.check(_ANSWER_S)

    async def forget(self, order: ForgetOrder) -> int:
        """Takes the prompts of the order's owners out of all pins, and returns how many there were.

        A granted pin that also has prompts with other salts keeps those, and its id.
        """
        num_forgotten = 0
        for pin in self._all_pins():
            tenant = pin.record.tenant
            spared = [
                each for each in pin.prompts if not order.covers(Owner.of(tenant, each.record.salt))
            ]
            num_covered = len(pin.prompts) - len(spared)
            num_forgotten += num_covered
            if num_covered and spared and pin.is_granted:
                await self._shrink(pin, spared)
            elif num_covered:
                await self._remove(pin)
        return num_forgotten

    def pins(self, tenant: str | None) -> tuple[Pin, ...]:
        """Lists a tenant's pins, or all for None, with what the workers held at the last check."""
        ready = self._ready_workers()
        kept = [pin for pin in self._all_pins() if tenant in (None, pin.record.tenant)]
        return tuple(self._describe(pin, ready) for pin in kept)

    async def check(self, timeout_s: float) -> None:
        """Asks the workers which prompts they still hold."""
        await self._workers.check(timeout_s)

    async def end_orphans(self) -> None:
        """Ends the pins that can compute nothing, since all their adapters have been unloaded."""
        for pin in self._all_pins():
            if pin.is_granted and not any(map(self._can_compute, pin.prompts)):
                await self._remove(pin)
                _log.info("A pin has ended with its adapter.", extra={"pin": pin.record.id})

    def paused(self) -> contextlib.AbstractAsyncContextManager[None]:
        """Keeps workers from computing pins in the block, so that the weights can change in it."""
        return self._workers.paused()

    async def close(self) -> None:
        """Stops computing prompts."""
        await self._tasks.close()

    async def reconcile(self) -> None:
        """Finds the prompts that are not warm, and begins to compute them in the background."""
        with contextlib.suppress(UnavailableError):
            await self.end_orphans()
        for pin in self._all_pins():
            self._release_outdated(pin)
        await self._workers.check(_ANSWER_S)
        if not self._ready_workers():
            return
        for pin in self._all_pins():
            if pin.checks_to_wait:
                pin.checks_to_wait -= 1
            elif any(map(self._needs_computing, pin.prompts)):
                self._start_warming(pin)

    def _start_warming(self, pin: _KeptPin) -> asyncio.Task[WarmfleetError | None]:
        """Returns the task that computes the pin's cold prompts, and starts it if need be."""
        if pin.warming is None or pin.warming.done():
            warm = self._warm_again if pin.is_granted else self._warm_first_time
            pin.warming = self._tasks.start(warm(pin))
        return pin.warming

    async def _warm_first_time(self, pin: _KeptPin) -> WarmfleetError | None:
        """Grants the pin, or drops it and returns the reason."""
        try:
            for prompt in self._cold_prompts(pin, lambda each: not self._is_warm(each)):
                await self._compute(pin, prompt)
            async with self._storing:
                if self._storage is not None:
                    await self._storage.write_pin(pin.record)
                pin.is_granted = True
        except WarmfleetError as error:
            self._drop(pin)
            await self._workers.check(_ANSWER_S)
            return error
        except BaseException:
            self._drop(pin)
            raise
        return None

    async def _warm_again(self, pin: _KeptPin) -> WarmfleetError | None:
        """Computes the prompts that it can, and returns the reason for the first that it cannot."""
        refusal = None
        refused: set[_KeptPrompt] = set()

        def is_due(prompt: _KeptPrompt) -> bool:
            return prompt not in refused and self._needs_computing(prompt)

        for prompt in self._cold_prompts(pin, is_due):
            try:
                await self._compute(pin, prompt)
            except UnavailableError as error:
                return error
            except InvalidRequestError as error:
                if refusal is None:
                    refusal = error
                refused.add(prompt)
        pin.checks_to_wait = RETRY_CHECKS if refusal else 0
        return refusal

    def _cold_prompts(
        self, pin: _KeptPin, is_due: Callable[[_KeptPrompt], bool]
    ) -> Iterable[_KeptPrompt]:
        """Yields the prompts that are due when their turn comes, in several passes."""
        for _ in range(_MAX_PASSES):
            self._release_outdated(pin)
            yield from filter(is_due, pin.prompts)

    async def _compute(self, pin: _KeptPin, prompt: _KeptPrompt) -> None:
        tenant = pin.record.tenant
        self._release(prompt)
        async with self._tenants[tenant].turn:
            prompt.place = await self._workers.place(tenant, lambda: self._rehash(tenant, prompt))

    def _rehash(self, tenant: str, prompt: _KeptPrompt) -> Submission:
        """Returns the prompt's submission, hashed again first if it is out of date."""
        if prompt.submission is not None and self._is_current(prompt):
            return prompt.submission
        digest = self._adapter_digest(prompt)
        if digest is None:
            name = prompt.record.adapter_name
            raise UnknownModelError("model", f"the adapter {name!r} has been unloaded.")
        spec = self._spec()
        assert spec is not None  # Nothing is pinned, and no worker is ready, before there is one.
        prompt.submission = prompt.record.submission(tenant, spec, digest)
        return prompt.submission

    def _adapter_digest(self, prompt: _KeptPrompt) -> str | None:
        """Returns the digest of a prompt's adapter: "" if it has none, None if it is unloaded."""
        if not prompt.record.adapter_name:
            return ""
        adapter = self._adapters().get(prompt.record.adapter_name)
        return adapter.digest if adapter else None

    def _is_current(self, prompt: _KeptPrompt) -> bool:
        """Says whether a request for this prompt would still get the hashes that it has."""
        submission, spec = prompt.submission, self._spec()
        if submission is None or submission.adapter != self._adapter_digest(prompt):
            return False
        return spec is None or spec.num_updates == submission.num_updates

    def _is_warm(self, prompt: _KeptPrompt) -> bool:
        return prompt.place is not None and prompt.place.is_warm and self._is_current(prompt)

    def _can_compute(self, prompt: _KeptPrompt) -> bool:
        return self._adapter_digest(prompt) is not None

    def _needs_computing(self, prompt: _KeptPrompt) -> bool:
        return not self._is_warm(prompt) and self._can_compute(prompt)

    def _release_outdated(self, pin: _KeptPin) -> None:
        for prompt in pin.prompts:
            if prompt.place is not None and not self._is_warm(prompt):
                self._release(prompt)

    def _release(self, prompt: _KeptPrompt) -> None:
        # A place that is no longer warm is one that its worker has lost already.
        if prompt.place is not None and prompt.place.is_warm:
            self._workers.release(prompt.place)
        prompt.place = None

    async def _remove(self, pin: _KeptPin) -> bool:
        """Ends a pin and tells whoever waits for it. Returns False if it had ended already."""
        async with self._storing:
            if self._find(pin.record.tenant, pin.record.id) is not pin:
                return False
            if pin.is_granted and self._storage is not None:
                await self._storage.delete_pin(pin.record)
            self._drop(pin)
            if pin.warming is not None:
                pin.warming.cancel()
        if pin.warming is not None:
            await asyncio.wait([pin.warming])  # It releases the prompt that it was computing.
        return True

    async def _shrink(self, pin: _KeptPin, spared: list[_KeptPrompt]) -> None:
        """Leaves a granted pin with only some of its prompts, which stay where they are."""
        record = replace(pin.record, prompts=tuple(each.record for each in spared))
        async with self._storing:
            if self._find(record.tenant, record.id) is not pin:
                return
            if self._storage is not None:
                await self._storage.write_pin(record)
            for prompt in set(pin.prompts).difference(spared):
                self._release(prompt)
            self._budget.remove(pin.record)
            self._budget.add(record)
            pin.record = record
            pin.prompts = spared
            if pin.warming is not None:
                pin.warming.cancel()  # It may be computing one of the others.
        if pin.warming is not None:
            await asyncio.wait([pin.warming])

    def _add(self, pin: _KeptPin) -> None:
        self._tenants.setdefault(pin.record.tenant, _TenantPins()).by_id[pin.record.id] = pin
        self._budget.add(pin.record)

    def _drop(self, pin: _KeptPin) -> None:
        """Drops a pin from memory, and releases its places."""
        tenant = pin.record.tenant
        if self._find(tenant, pin.record.id) is not pin:
            return
        del self._tenants[tenant].by_id[pin.record.id]
        if not self._tenants[tenant].by_id:
            del self._tenants[tenant]
        self._budget.remove(pin.record)
        for prompt in pin.prompts:
            self._release(prompt)

    def _find(self, tenant: str, pin_id: str) -> _KeptPin | None:
        return self._tenants[tenant].by_id.get(pin_id) if tenant in self._tenants else None

    def _all_pins(self) -> list[_KeptPin]:
        return [pin for tenant in self._tenants.values() for pin in tenant.by_id.values()]

    def _describe(self, pin: _KeptPin, ready_workers: Collection[int]) -> Pin:
        places = [prompt.place for prompt in pin.prompts if self._is_warm(prompt)]
        reachable = [place for place in places if place and place.worker in ready_workers]
        return Pin(
            id=pin.record.id,
            num_prompts=len(pin.prompts),
            num_tokens=pin.record.num_tokens,
            num_warm_prompts=len(reachable),
            tenant=pin.record.tenant,
        )
