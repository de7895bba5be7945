"""Takes a fleet from one version of its weights to the next, or leaves it as it was.

Every worker first loads the new weights beside its own. Then gateways hold new requests until the
running ones have ended. Up to there any failure calls the update off. After that it stands, and a
worker that cannot swap is replaced by one that loads the new weights.
"""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable, Collection, Hashable, Sequence
from dataclasses import replace
from typing import Protocol

from warmfleet.controller.supervisor.pins import PinKeeper
from warmfleet.controller.supervisor.plan import Shared
from warmfleet.core.errors import ModelError, UnavailableError
from warmfleet.core.spec import FleetSpec
from warmfleet.core.tasks import wait_until

_log = logging.getLogger(__name__)


class Updatable(Protocol):
    """A worker, in whatever state."""

    async def stage_weights(
        self, model: str, revision: str | None
    ) -> Sequence[tuple[FleetSpec, str | None]]:
        """For each rank, the spec and commit of what it has loaded. Nothing if it is not up."""

    async def settle_weights(self) -> None:
        """Makes it serve the fleet's version, or end. It drops any other that it has staged."""


class WeightUpdater:
    def __init__(
        self,
        shared: Shared,
        workers: Callable[[], Collection[Updatable]],
        gateways: Callable[[], Collection[Hashable]],
        pins: PinKeeper,
        record: Callable[..., Awaitable[None]],
    ) -> None:
        self._record = record
        self._shared, self._workers, self._gateways, self._pins = shared, workers, gateways, pins
        self.hold = 0  # while gateways are to hold new requests, a number of its own
        self._holds = itertools.count(1)
        self._drained: set[Hashable] = set()
        self._is_busy = False

    def note_drained(self, gateway: Hashable, hold: int) -> None:
        if hold and hold == self.hold:
            self._drained.add(gateway)

    async def update(self, model: str, revision: str | None) -> str:
        """Returns the new version."""
        if self._is_busy:
            raise UnavailableError("Another update of the weights is under way.")
        self._is_busy = True
        try:
            try:
                spec, commit = await self._stage(model, revision)
                await self._drain()
                # First, so that a restarted supervisor never goes back behind an answer.
                updated = self._shared.options_for(spec, model, commit)
                await self._record(spec=spec, updated=updated)
            except Exception:
                await self._settle()
                raise
            async with self._pins.rehashed(spec):
                self._shared.spec, self._shared.updated = spec, updated
                await self._settle()
        finally:
            self._is_busy, self.hold = False, 0
            self._shared.announce()
        _log.info("The weights were updated.", extra={"version": spec.weights_version})
        return spec.weights_version

    async def _stage(self, model: str, revision: str | None) -> tuple[FleetSpec, str | None]:
        staging = (worker.stage_weights(model, revision) for worker in self._workers())
        staged: set[tuple[FleetSpec, str | None]] = set()
        for outcome in await asyncio.gather(*staging, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
            staged.update(outcome)
        if not staged or self._shared.spec is None:
            raise UnavailableError("No worker is up to load the weights.")
        if len(staged) > 1:
            raise ModelError(f"The workers do not all find the same weights in {model}.")
        spec, commit = staged.pop()
        return replace(spec, num_updates=self._shared.spec.num_updates + 1), commit

    async def _drain(self) -> None:
        self.hold, self._drained = next(self._holds), set()
        self._shared.announce()
        timeout_s = self._shared.plan.options.drain_timeout + 1  # for the gateways to hear of it
        if not await wait_until(lambda: self._drained.issuperset(self._gateways()), timeout_s):
            raise UnavailableError(
                "Requests were still running after --drain-timeout, so the weights are unchanged."
            )

    async def _settle(self) -> None:
        await asyncio.gather(*(worker.settle_weights() for worker in self._workers()))
