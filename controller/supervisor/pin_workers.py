"""Has workers compute and hold pinned prompts, and finds out which they have lost."""

import asyncio
import bisect
import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

from warmfleet.core.arrays import Hashes
from warmfleet.core.errors import InvalidRequestError, UnavailableError
from warmfleet.core.ownership import number_of
from warmfleet.core.tasks import first_of
from warmfleet.wire.generation import Keep, Submission


@dataclass(slots=True, eq=False)
class PinPlace:
    """Stands for one prompt on one worker, which is computing it or holds it."""

    worker: int
    name: str  # by which the worker knows it; no other place ever has it
    hashes: Hashes
    is_warm: bool = False  # False again once it is released


@dataclass(slots=True)
class _WorkerPlaces:
    """Holds the pinned prompts of one worker."""

    by_name: dict[str, PinPlace] = field(default_factory=dict)
    # How many warm prompts have each block. The first word of a hash is enough to rank by.
    block_uses: Counter[int] = field(default_factory=Counter)
    num_blocks: int = 0  # of the warm prompts; a shared block counts for each

    def count_shared(self, hashes: Hashes) -> int:
        """Returns how many of a prompt's blocks this worker's pins already hold.

        A hash covers all blocks before it, so those are leading blocks, and bisection finds them.
        """
        return bisect.bisect(hashes, False, key=lambda each: int(each[0]) not in self.block_uses)


class PinPlaces:
    """Knows which worker holds each pinned prompt, and where the next should go.

    It does no I/O. What a call costs depends on its own prompt, and not on how many others are
    pinned.
    """

    def __init__(self) -> None:
        self._workers: defaultdict[int, _WorkerPlaces] = defaultdict(_WorkerPlaces)
        self._numbers = itertools.count()

    def rank(self, hashes: Hashes, workers: Iterable[int]) -> list[int]:
        """Orders workers for a prompt: by how much of it they hold, then by how little in all."""

        def cost(worker: int) -> tuple[int, int]:
            places = self._workers[worker]
            return -places.count_shared(hashes), places.num_blocks

        return sorted(workers, key=cost)

    def on(self, worker: int) -> list[PinPlace]:
        """Lists the prompts that a worker holds or is computing."""
        return list(self._workers[worker].by_name.values())

    def reserve(self, worker: int, hashes: Hashes) -> PinPlace:
        """Records that a worker is about to compute a prompt."""
        place = PinPlace(worker, str(next(self._numbers)), hashes)
        self._workers[worker].by_name[place.name] = place
        return place

    def mark_warm(self, place: PinPlace) -> None:
        """Records that the worker holds the prompt, unless the place was released meanwhile."""
        places = self._workers[place.worker]
        if place.name in places.by_name:
            place.is_warm = True
            places.block_uses.update(place.hashes[:, 0].tolist())
            places.num_blocks += len(place.hashes)

    def release(self, place: PinPlace) -> None:
        """Forgets a place. Releasing it again does nothing."""
        places = self._workers[place.worker]
        places.by_name.pop(place.name, None)
        if not place.is_warm:
            return
        place.is_warm = False
        places.num_blocks -= len(place.hashes)
        for block in place.hashes[:, 0].tolist():
            places.block_uses[block] -= 1
            if not places.block_uses[block]:
                places.block_uses.pop(block)


class PinHolder(Protocol):
    """Is a worker as pins see it. Its calls raise `UnavailableError` if it has gone."""

    async def pin(self, submission: Submission) -> str | None:
        """Computes the prompt and holds it, or says why it cannot."""

    async def keep_pins(self, wanted: set[str]) -> set[str]:
        """Drops all others, computed or not, and returns those that it holds.

        It answers between two steps of the model.
        """


@dataclass(slots=True)
class _Checks:
    """Holds the state of the `keep_pins` calls to one worker."""

    # Ray may reorder calls, and an older list of wanted pins would drop a newer prompt. So a
    # prompt is sent only while no list is on its way.
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    num_begun: int = 0  # calls, so far
    may_hold_pins: bool = False  # If not, it need not be asked.
    has_unwanted: bool = False  # It holds or computes a prompt that has been released.


class PinWorkers:
    """Computes one prompt at a time in the whole fleet, in the order in which they come."""

    def __init__(self, ready_workers: Callable[[], Mapping[int, PinHolder]]) -> None:
        self._ready_workers = ready_workers
        self._places = PinPlaces()
        self._checks: defaultdict[int, _Checks] = defaultdict(_Checks)
        self._computing = asyncio.Lock()
        self._pause_wanted = asyncio.Event()

    async def place(self, tenant: str, current: Callable[[], Submission]) -> PinPlace:
        """Has some worker compute and hold a prompt, or raises the reason why none does.

        `current` is called when the prompt's turn comes, since the weights may change until then.
        """
        while True:
            async with self._computing:
                if self._pause_wanted.is_set():
                    continue  # to the back of the queue, and so behind the pause
                offer = asyncio.create_task(self._offer(tenant, current()))
                try:
                    await first_of(offer, self._pause_wanted.wait())
                except asyncio.CancelledError:
                    # The offer may have succeeded at the last moment, and nobody will own it.
                    if offer.done() and not offer.cancelled() and not offer.exception():
                        self.release(offer.result())
                    raise
                if not offer.cancelled():
                    return offer.result()

    def release(self, place: PinPlace) -> None:
        """Gives up a place. Its worker hears of that with the next check."""
        self._places.release(place)
        self._checks[place.worker].has_unwanted = True

    async def check(self, timeout_s: float) -> None:
        """Tells each worker what to keep, and releases the places that have been lost."""
        ready = self._ready_workers()
        # A worker that is down or leaving has lost everything.
        for worker in self._checks.keys() - ready.keys():
            for place in self._places.on(worker):
                self._places.release(place)
        holding = [worker for worker in ready if self._checks[worker].may_hold_pins]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await asyncio.gather(*map(self._check_worker, holding))

    @contextlib.asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Keeps workers from computing pins in the block. A prompt that had begun starts again."""
        self._pause_wanted.set()
        try:
            await self._computing.acquire()
        finally:
            self._pause_wanted.clear()
        try:
            # The answers come once the workers are out of the steps that they had begun.
            holding = [worker for worker, checks in self._checks.items() if checks.may_hold_pins]
            await asyncio.gather(*map(self._check_worker, holding))
            yield
        finally:
            self._computing.release()

    async def _offer(self, tenant: str, submission: Submission) -> PinPlace:
        """Offers a prompt to the workers in turn, until one holds it."""
        refusal = None
        workers = self._ready_workers()
        for worker in self._places.rank(submission.hashes, workers):
            checks = self._checks[worker]
            if checks.has_unwanted:  # It may need the room.
                await self._check_worker(worker)
            async with checks.lock:
                place = self._places.reserve(worker, submission.hashes)
                checks.may_hold_pins = True
            keep = Keep(number_of(tenant), pin=place.name)
            try:
                refusal = await workers[worker].pin(replace(submission, keep=keep))
            except UnavailableError:
                self.release(place)
                continue
            except BaseException:
                self.release(place)
                raise
            if refusal is None:
                self._places.mark_warm(place)
                return place
            self._places.release(place)
        if refusal is None:
            raise UnavailableError("No worker is ready to compute the prompts.")
        raise InvalidRequestError("prompts", refusal)

    async def _check_worker(self, worker: int) -> None:
        """Tells one worker which prompts to keep, and releases those that it has lost."""
        checks = self._checks[worker]
        num_begun = checks.num_begun
        async with checks.lock:
            holder = self._ready_workers().get(worker)
            # A check that began after this one was asked for serves as well.
            if holder is None or (checks.num_begun > num_begun and not checks.has_unwanted):
                return
            checks.num_begun += 1
            places = self._places.on(worker)
            # Noted before the call: a prompt that becomes warm during it may not be in the answer.
            warm = [place for place in places if place.is_warm]
            checks.has_unwanted = False
            held = None
            try:
                with contextlib.suppress(UnavailableError):
                    held = await holder.keep_pins({place.name for place in places})
            finally:
                if held is None:  # The worker may not have heard, so it must be told again.
                    checks.has_unwanted = True
            if held is None:
                return
            checks.may_hold_pins = bool(places)
            for place in warm:
                if place.name not in held:
                    self._places.release(place)
