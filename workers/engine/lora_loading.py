"""The adapters that an engine has in host memory, and their way into the runner's slots."""

from collections.abc import Callable, Iterable

from warmfleet.core.arrays import Ints
from warmfleet.core.errors import InvalidRequestError
from warmfleet.models.lora import Adapter
from warmfleet.wire.generation import Submission
from warmfleet.workers.runner.base import Runner
from warmfleet.workers.runner.plan import NO_ADAPTER
from warmfleet.workers.scheduler.lora_slots import AdapterSlots

_EMPTY = Adapter("", {})


class HeldAdapters:
    def __init__(self, runner: Runner, slots: AdapterSlots, clock: Callable[[], float]) -> None:
        self.num_loads = 0
        self.load_s = 0.0  # a fading mean of the time that filling a slot holds the engine up
        self._runner, self._slots, self._clock = runner, slots, clock
        self._contents: dict[str, Adapter] = {}
        self._in_runner = [""] * len(slots.digests)
        self._with_saved: set[int] = set()  # the slots that hold saved tensors in the runner

    def add(self, adapter: Adapter) -> None:
        self._contents.setdefault(adapter.digest, adapter)

    def keep(self, digests: set[str], live: Iterable[Submission]) -> set[str]:
        used = {each.adapter for each in live if each.adapter}
        self._contents = {k: v for k, v in self._contents.items() if k in digests or k in used}
        self._free_dropped()
        return used

    def _free_dropped(self) -> None:
        """Frees the saved tensors of dropped adapters, whose memory others may now take."""
        for slot in sorted(self._with_saved):
            if self._in_runner[slot] not in self._contents:
                self._in_runner[slot] = ""
                self._runner.load_adapter(slot, _EMPTY)
                self._with_saved.remove(slot)

    def check(self, submission: Submission) -> None:
        if submission.adapter and submission.adapter not in self._contents:
            raise InvalidRequestError("model", "names an adapter that has been unloaded.")

    def fill_slots(self, used: Ints) -> None:
        """Those that a step uses, where the runner still has another."""
        for slot in set(used.tolist()) - {NO_ADAPTER}:
            if self._in_runner[slot] != (digest := self._slots.digests[slot]):
                began_s, self._in_runner[slot] = self._clock(), ""
                adapter = self._contents[digest]
                if adapter.saved:
                    self._with_saved.add(slot)
                self._runner.load_adapter(slot, adapter)
                self._in_runner[slot] = digest
                self.num_loads += 1
                self.load_s += (self._clock() - began_s - self.load_s) / min(self.num_loads, 4)
