"""Undoes a step that failed, and finds the request that is to blame."""

import numpy as np

from warmfleet.cache.pool import BlockPool
from warmfleet.wire.generation import Failure
from warmfleet.workers.scheduler import kernels
from warmfleet.workers.scheduler.admission import Admission
from warmfleet.workers.scheduler.batch_table import BatchTable
from warmfleet.workers.scheduler.ledger import Ledger
from warmfleet.workers.scheduler.requests import Sequence, State
from warmfleet.workers.scheduler.step import Step

MAX_LONE_FAILURES = 2


class StepRecovery:
    """Keeps one bad request from failing those that shared its step.

    Every sequence of a failed step is a *suspect*. Suspects run alone, one after the other, until
    each is past where that step would have left it. One that keeps failing by itself ends.
    """

    def __init__(
        self, pool: BlockPool, table: BatchTable, admission: Admission, ledger: Ledger
    ) -> None:
        self._pool = pool
        self._table = table
        self._admission = admission
        self._ledger = ledger
        self._suspects: dict[Sequence, int] = {}  # with the count of tokens that clears each

    @property
    def has_suspects(self) -> bool:
        return bool(self._suspects)

    def undo(self, steps: list[Step], message: str) -> None:
        """Takes back the steps in flight, of which the first has failed."""
        table = self._table
        failed = steps[0]
        pending = np.concatenate([step.pending for step in steps])
        self._pool.withdraw(pending)
        lost_rows = table.undo_groups(np.concatenate([step.rows for step in steps]))
        for step in reversed(steps):
            kernels.rewind(table.records, step.rows, step.samples.rows, step.before)
            table.fork_copies |= step.fork_copies
            table.release(step.held_rows)

        # Whoever reused a pending block counts on keys and values that were never written.
        admitted = [each for each in table.sequences.values() if each.state is not State.FORK]
        misled = {each for each in admitted if np.isin(table.sealed(each.row), pending).any()}
        suspects = self._add_suspects(failed, misled)
        for sequence in reversed(admitted):
            sequence.has_lost_state = sequence.row in lost_rows
            if sequence in misled or sequence.has_lost_state:
                self._admission.start_over(sequence)

        if len(failed.rows) == 1 and suspects:
            (culprit,) = suspects
            culprit.num_failures += 1
            if culprit.num_failures >= MAX_LONE_FAILURES:
                self._ledger.fail(Failure(culprit.request.submission.key, message))

    def next_suspect(self, now_s: float) -> Sequence | None:
        """Returns the sequence that has to run alone next, and drops those that are cleared."""
        for sequence, end in list(self._suspects.items()):
            # One that lost its recurrent state was sent back to the queue, but is still a suspect.
            if sequence.has_lost_state and sequence.state is State.WAITING:
                self._admission.admit(sequence, now_s)
            if sequence.state is State.RUNNING:
                sequence.has_lost_state = False
                if self._table.num_computed[sequence.row] < end:
                    return sequence
                sequence.num_failures = 0
            if not sequence.has_lost_state or sequence.state is State.ENDED:
                del self._suspects[sequence]
        return None

    def _add_suspects(self, failed: Step, misled: set[Sequence]) -> list[Sequence]:
        suspects = []
        for row, end in zip(failed.rows.tolist(), failed.plan.context_lens.tolist(), strict=True):
            sequence = self._admission.running.get(row)
            if sequence is not None and sequence not in misled:
                self._suspects[sequence] = max(end, self._suspects.get(sequence, 0))
                suspects.append(sequence)
        return suspects
