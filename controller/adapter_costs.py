"""What it costs, in seconds, for each worker to have a request's adapter in a slot."""

from collections.abc import Iterable, Mapping

from warmfleet.wire.reports import WorkerStats

# Until a worker has measured it: filling a slot, in prompt tokens.
PRIOR_LOAD_TOKENS = 32
# A slot that is in use empties when its sequences end, after about so many steps.
WAIT_STEPS = 128
_COMING_S = 2.0  # for a worker to report an adapter that a placed request brings


class AdapterCosts:
    def __init__(self) -> None:
        self._coming: dict[int, dict[str, float]] = {}  # by worker and digest: until when

    def of(
        self, digest: str, workers: Mapping[int, WorkerStats], token_s: float, now_s: float
    ) -> list[float]:
        """In the order of `workers`."""
        measured = [stats.adapter_load_s for stats in workers.values() if stats.adapter_load_s]
        load_s = sum(measured) / len(measured) if measured else PRIOR_LOAD_TOKENS * token_s

        def cost(slot: int, stats: WorkerStats) -> float:
            coming, num_held = self._coming_to(slot, stats.adapters, now_s), len(stats.adapters)
            if digest in stats.adapters or digest in coming:
                return 0.0
            # The engine fills a slot between steps, so every running sequence waits for it too.
            # The more adapters a worker has, the likelier that this one pushes another out.
            cost_s = load_s * (1 + stats.num_running + num_held / (num_held + 1))
            if stats.idle_adapter_slots <= len(coming):
                rate, count = stats.decode_tokens_per_s, max(1, stats.num_running)
                cost_s += WAIT_STEPS * count * (1 / rate if rate else token_s)
            return cost_s

        return [cost(slot, stats) for slot, stats in workers.items()]

    def note_placed(self, digest: str, slot: int, stats: WorkerStats, now_s: float) -> None:
        self._coming[slot] = self._coming_to(slot, stats.adapters, now_s)
        self._coming[slot][digest] = now_s + _COMING_S

    def forget(self, slot: int) -> None:
        self._coming.pop(slot, None)

    def _coming_to(self, slot: int, held: Iterable[str], now_s: float) -> dict[str, float]:
        known = self._coming.get(slot, {})
        return {k: until_s for k, until_s in known.items() if until_s > now_s and k not in held}
