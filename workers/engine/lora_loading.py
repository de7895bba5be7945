"""Keeps an engine's adapters in host memory, and loads them into the runner's LoRA slots."""

from collections.abc import Callable, Iterable

from warmfleet.core.arrays import Ints
from warmfleet.core.errors import InvalidRequestError
from warmfleet.models.lora import Adapter
from warmfleet.wire.generation import Submission
from warmfleet.workers.runner.base import Runner
from warmfleet.workers.runner.plan import NO_ADAPTER

_EMPTY = Adapter("", {})
_LOADS_IN_MEAN = 4


class HeldAdapters:
    """Makes the runner's LoRA slots hold what the scheduler has assigned, just before a step."""

    def __init__(
        self, runner: Runner, adapter_in: Callable[[int], str], clock: Callable[[], float]
    ) -> None:
        """`adapter_in` returns the digest that the scheduler expects in a LoRA slot."""
        self.num_loads = 0
        self.load_s = 0.0  # a fading mean of the time that one load holds the engine up
        self._runner = runner
        self._adapter_in = adapter_in
        self._clock = clock
        self._contents: dict[str, Adapter] = {}  # by digest
        self._in_runner: dict[int, str] = {}  # digests, by LoRA slot
        self._with_saved: set[int] = set()  # the LoRA slots that hold tensors which are saved whole

    def add(self, adapter: Adapter) -> None:
        """Keeps an adapter, unless one with its digest is here."""
        self._contents.setdefault(adapter.digest, adapter)

    def keep(self, digests: set[str], live: Iterable[Submission]) -> set[str]:
        """Drops other adapters unless `live` submissions use them. Returns all that those use."""
        used = {each.adapter for each in live if each.adapter}
        for digest in self._contents.keys() - digests - used:
            del self._contents[digest]
        # Other adapters may now take the memory of the dropped ones' saved tensors.
        for lora_slot in sorted(self._with_saved):
            if self._in_runner.get(lora_slot) not in self._contents:
                self._in_runner.pop(lora_slot, None)
                self._runner.load_adapter(lora_slot, _EMPTY)
                self._with_saved.remove(lora_slot)
        return used

    def check(self, submission: Submission) -> None:
        """Raises `InvalidRequestError` if a submission names an adapter that cannot run it."""
        if not submission.adapter:
            return
        adapter = self._contents.get(submission.adapter)
        if adapter is None:
            raise InvalidRequestError("model", "names an adapter that has been unloaded.")
        if submission.images and adapter.changes_tower:
            problem = (
                "names an adapter that changes the vision tower, which warmfleet does not "
                "implement; to send images, merge it into the model."
            )
            raise InvalidRequestError("model", problem)

    def load(self, lora_slots: Ints) -> None:
        """Loads the adapters of a step's LoRA slots, where the runner still has another."""
        for lora_slot in set(lora_slots.tolist()) - {NO_ADAPTER}:
            digest = self._adapter_in(lora_slot)
            if self._in_runner.get(lora_slot) != digest:
                self._load_one(lora_slot, digest)

    def _load_one(self, lora_slot: int, digest: str) -> None:
        began_s = self._clock()
        self._in_runner.pop(lora_slot, None)  # A load that fails leaves neither adapter whole.
        adapter = self._contents[digest]
        if adapter.saved:
            self._with_saved.add(lora_slot)
        self._runner.load_adapter(lora_slot, adapter)
        self._in_runner[lora_slot] = digest
        self.num_loads += 1
        seconds = self._clock() - began_s
        self.load_s += (seconds - self.load_s) / min(self.num_loads, _LOADS_IN_MEAN)
