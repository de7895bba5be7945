"""Feeds the fleet's traffic to the capacity curve."""

from warmfleet.cache.capacity import CapacityCurve
from warmfleet.cache.events import DEVICE_STORED, CacheEvents
from warmfleet.cache.scales import SCALES
from warmfleet.messages.placement import PlaceRequest
from warmfleet.messages.reports import WorkerStats


class FleetCurve:
    """The hit tokens that the prompts placed so far would have had with less or more cache."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._curve = CapacityCurve()
        self._blocks_by_slot: dict[int, int] = {}
        self._capacity_blocks = 0
        self._earlier = (0,) * (1 + len(SCALES))  # the totals at the last reset

    @property
    def totals(self) -> tuple[int, ...]:
        """The prompt tokens, then the hit tokens at each of `SCALES`. None ever falls."""
        since = self._curve.prompt_tokens, *self._curve.hit_tokens
        return tuple(a + b for a, b in zip(self._earlier, since, strict=True))

    def add_worker(self, slot: int, stats: WorkerStats) -> None:
        device = stats.running_blocks + stats.cached_blocks + stats.free_blocks
        self._blocks_by_slot[slot] = device + stats.host_cached_blocks + stats.host_free_blocks
        self._capacity_blocks = sum(self._blocks_by_slot.values())

    def remove_worker(self, slot: int) -> None:
        self._capacity_blocks -= self._blocks_by_slot.pop(slot, 0)

    def note_prompt(self, request: PlaceRequest) -> None:
        num_tokens = request.num_tokens
        self._curve.record(request.hashes, num_tokens, self._block_size, self._capacity_blocks)

    def note_events(self, events: CacheEvents) -> None:
        """Stored events are all that the controller sees of the blocks of answers."""
        stored = events.hashes.compress(events.kinds == DEVICE_STORED, axis=0)
        if len(stored):
            self._curve.record(stored, 0, self._block_size, self._capacity_blocks)

    def reset(self) -> None:
        self._earlier, self._curve = self.totals, CapacityCurve()
