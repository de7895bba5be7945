"""Predicts what it costs each worker, in seconds, to get a request's adapter into a LoRA slot."""

from collections.abc import Mapping

from warmfleet.wire.reports import WorkerStats

# Until a worker has measured it, filling a LoRA slot takes as long as so many prompt tokens.
PRIOR_LOAD_TOKENS = 32
# A LoRA slot that is in use empties when its sequences end, after about so many steps.
WAIT_STEPS = 128
_COMING_S = 2.0  # for a worker to report an adapter that a placed request brings


class AdapterCosts:
    """Prices adapters by the workers' reports, and by what placed requests are bringing them."""

    def __init__(self) -> None:
        self._coming: dict[int, dict[str, float]] = {}  # by worker and digest: until when

    def of(
        self, digest: str, workers: Mapping[int, WorkerStats], token_s: float, now_s: float
    ) -> list[float]:
        """Returns each worker's cost for the adapter, in the order of `workers`."""
        measured = [stats.adapter_load_s for stats in workers.values() if stats.adapter_load_s]
        load_s = sum(measured) / len(measured) if measured else PRIOR_LOAD_TOKENS * token_s

        def cost(worker_id: int, stats: WorkerStats) -> float:
            coming = self._coming_to(worker_id, stats, now_s)
            if digest in stats.adapters or digest in coming:
                return 0.0
            # The engine fills a LoRA slot between steps, so every running sequence waits for it
            # too. The more adapters a worker has, the likelier that this one pushes another out.
            num_held = len(stats.adapters)
            cost_s = load_s * (1 + stats.num_running + num_held / (num_held + 1))
            if stats.idle_adapter_slots <= len(coming):
                rate = stats.decode_tokens_per_s
                decode_token_s = 1 / rate if rate else token_s
                cost_s += WAIT_STEPS * max(1, stats.num_running) * decode_token_s
            return cost_s

        return [cost(worker_id, stats) for worker_id, stats in workers.items()]

    def note_placed(self, digest: str, worker_id: int, stats: WorkerStats, now_s: float) -> None:
        """Counts an adapter as being on a worker, until that has had time to report it."""
        self._coming[worker_id] = self._coming_to(worker_id, stats, now_s)
        self._coming[worker_id][digest] = now_s + _COMING_S

    def forget(self, worker_id: int) -> None:
        """Forgets a worker that has left."""
        self._coming.pop(worker_id, None)

    def _coming_to(self, worker_id: int, stats: WorkerStats, now_s: float) -> dict[str, float]:
        """Returns the adapters that are on their way to a worker, and not yet in its report."""
        return {
            digest: until_s
            for digest, until_s in self._coming.get(worker_id, {}).items()
            if until_s > now_s and digest not in stats.adapters
        }
