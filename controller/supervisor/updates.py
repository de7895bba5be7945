"""Takes a fleet from one version of its weights to the next, or leaves it as it was.

Every worker first loads the new weights beside its own. Then gateways hold new requests until the
running ones have ended. Up to there any failure calls the update off. After that it stands, and a
worker that cannot swap is replaced by one that loads the new weights.

If the workers cannot start, say because the folder of their weights is gone, the update is a
rescue: one worker starts on the new weights, and the update stands once it has loaded them.
"""

import asyncio
import itertools
import logging
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from typing import Protocol, TypeAlias

from warmfleet.controller.supervisor.pins import PinKeeper
from warmfleet.controller.supervisor.shared import Shared
from warmfleet.core.errors import ModelError, UnavailableError
from warmfleet.core.options import EngineOptions
from warmfleet.core.spec import FleetSpec
from warmfleet.core.tasks import all_of, wait_until

_MIN_DRAIN_S = 1.0  # Gateways need some time to hear of a hold and to answer.
# The fields of the spec that no update may change.
_FIXED_FIELDS = ("kv_dtype", "kv_layout", "block_size", "max_model_len", "groups")

Staged: TypeAlias = tuple[FleetSpec, str | None]  # what a rank has loaded, and its commit

_log = logging.getLogger(__name__)


class Updatable(Protocol):
    """Is a worker as an update sees it, in whatever state."""

    cannot_start: bool  # Its last attempt to start failed.

    @property
    def is_up(self) -> bool: ...

    async def stage_weights(self, model: str, revision: str | None) -> Sequence[Staged]:
        """Loads new weights beside the old on each rank. A worker that is down returns nothing."""

    async def start_on_weights(self, model: str, revision: str | None) -> Sequence[Staged]:
        """Starts a worker that is not up on these weights. It serves only once it is settled."""

    async def settle_weights(self) -> None:
        """Makes the worker serve the fleet's weights or restart, and frees what else it staged."""


class WeightUpdater:
    """Carries out one update at a time. `workers` and `gateways` list those there are now."""

    def __init__(
        self,
        shared: Shared,
        workers: Callable[[], Collection[Updatable]],
        gateways: Callable[[], Collection[Hashable]],
        pins: PinKeeper,
    ) -> None:
        self._shared = shared
        self._workers = workers
        self._gateways = gateways
        self._pins = pins
        # Not 0 while gateways are to hold new requests. Each hold has a new number, so that a late
        # answer to an earlier one does not count.
        self.hold = 0
        self._holds = itertools.count(1)
        self._drained: set[Hashable] = set()
        self._is_busy = False

    def note_drained(self, gateway: Hashable, hold: int) -> None:
        """Records that a gateway has no request left that began before the given hold."""
        if hold and hold == self.hold:
            self._drained.add(gateway)

    async def update(self, model: str, revision: str | None) -> str:
        """Moves the fleet to new weights, and returns their version."""
        if self._is_busy:
            raise UnavailableError("Another update of the weights is under way.")
        self._is_busy = True
        try:
            spec, commit = await self._stage(model, revision)
            # Before the hold: a step of a long pin would keep a worker from swapping, and with
            # that every held request waiting.
            async with self._pins.paused():
                await self._switch(spec, self._shared.options_for(spec, model, commit))
        except Exception:
            await self._settle()  # Workers free what they have staged.
            raise
        finally:
            self._is_busy = False
        _log.info("The weights were updated.", extra={"version": spec.weights_version})
        return spec.weights_version

    async def _switch(self, spec: FleetSpec, updated: EngineOptions) -> None:
        """Waits for the running requests, makes the update stand, and has the workers swap."""
        try:
            # In a rescue nothing runs, and the requests that wait for a worker would never end.
            if self._is_any_up():
                await self._drain()
            # Stored before any worker swaps, so that a restarted supervisor never goes back to
            # older weights than an answer came from.
            assert self._shared.spec is not None
            spec = spec.joined_by(self._shared.spec)  # Another kind of worker may have come since.
            await self._shared.desired.write(spec=spec, updated=updated)
            await self._settle()
        finally:
            self.hold = 0
            self._shared.announce()

    async def _stage(self, model: str, revision: str | None) -> Staged:
        """Has workers load the new weights, and returns the spec and commit that they all found."""
        # Workers that are only starting are waited for, since a rescue fails waiting requests.
        await wait_until(
            lambda: self._is_any_up() or any(each.cannot_start for each in self._workers()),
            self._shared.plan.options.placement_timeout,
        )
        current = self._shared.spec
        if current is None:
            raise UnavailableError("No worker has been up yet, so there are no weights to update.")
        if self._is_any_up():
            staged = await self._stage_beside(model, revision)
        else:
            staged = await self._rescue(current, model, revision)
        # Workers of different kinds agree on all but how they round.
        staged = {(replace(spec, numerics=current.numerics), commit) for spec, commit in staged}
        if len(staged) > 1:
            raise ModelError(f"The workers do not all find the same weights in {model}.")
        spec, commit = staged.pop()
        return replace(spec, num_updates=current.num_updates + 1), commit

    async def _stage_beside(self, model: str, revision: str | None) -> set[Staged]:
        """Stages the weights on every worker that is up. It raises only when all have finished."""
        staging = (worker.stage_weights(model, revision) for worker in self._workers())
        staged = {rank for ranks in await all_of(staging) for rank in ranks}
        if not staged:
            raise UnavailableError("No worker is up to load the weights.")
        return staged

    async def _rescue(self, current: FleetSpec, model: str, revision: str | None) -> set[Staged]:
        """Starts a worker that cannot load the old weights on the new ones."""
        worker = next((each for each in self._workers() if each.cannot_start), None)
        if worker is None:
            raise UnavailableError("No worker is up to load the weights.")
        staged = set(await worker.start_on_weights(model, revision))
        for spec, _ in staged:
            # A worker that starts afresh could lay out its blocks otherwise, as on another device.
            expected = replace(spec, **{name: getattr(current, name) for name in _FIXED_FIELDS})
            if differences := expected.differences(spec):
                raise ModelError(f"{model} does not match the fleet: its {', '.join(differences)}.")
        return staged

    def _is_any_up(self) -> bool:
        return any(worker.is_up for worker in self._workers())

    async def _drain(self) -> None:
        """Has the gateways hold new requests, and waits until their running ones have ended."""
        self.hold = next(self._holds)
        self._drained = set()
        self._shared.announce()
        timeout_s = max(self._shared.plan.options.drain_timeout, _MIN_DRAIN_S)
        if not await wait_until(lambda: self._drained.issuperset(self._gateways()), timeout_s):
            raise UnavailableError(
                "Requests were still running after --drain-timeout, so the weights are unchanged."
            )

    async def _settle(self) -> None:
        await asyncio.gather(*(worker.settle_weights() for worker in self._workers()))
