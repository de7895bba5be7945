"""Runs `Priority.IDLE` work, which prepares a next turn, while the worker has nothing else."""

from warmfleet.wire.generation import Failure, RequestKey
from warmfleet.workers.scheduler.admission import Admission
from warmfleet.workers.scheduler.batch_table import BatchTable
from warmfleet.workers.scheduler.ledger import Ledger
from warmfleet.workers.scheduler.requests import LiveRequest, State

MAX_IDLE_REQUESTS = 64
MAX_IDLE_WAIT_S = 30.0  # By then its turn has probably come.


class IdleWork:
    """Admits idle requests one at a time, and takes them off the worker when a real one comes.

    Each has one sequence, and generates nothing. What it has computed stays in the cache.
    """

    def __init__(self, table: BatchTable, admission: Admission, ledger: Ledger) -> None:
        self._table = table
        self._admission = admission
        self._ledger = ledger
        self._requests: dict[RequestKey, LiveRequest] = {}  # oldest first; some may have ended
        self.num_dropped = 0

    def add(self, request: LiveRequest) -> None:
        """Takes in a request that has just been queued. If there are too many, the oldest goes."""
        self._requests[request.submission.key] = request
        live = self.requests()
        if len(live) > MAX_IDLE_REQUESTS:
            self._drop(live[0])

    def requests(self) -> list[LiveRequest]:
        """Returns the idle requests that have not ended, oldest first."""
        if not self._requests:
            return []
        self._requests = {key: each for key, each in self._requests.items() if each.sequences}
        return list(self._requests.values())

    def tend(self, now_s: float) -> None:
        """Starts, stops or drops idle work. Call it before a step is planned."""
        requests = self.requests()
        if not requests:
            return
        is_busy = len(self._ledger.requests) > len(requests)
        for request in requests:
            (sequence,) = request.sequences
            if is_busy and sequence.state is State.RUNNING:
                # If a step in flight holds its row, it only sits this one out.
                if not self._table.is_held(sequence.row):
                    self._admission.send_back(sequence)
            elif sequence.state is State.WAITING and now_s - request.arrived_s > MAX_IDLE_WAIT_S:
                self._drop(request)
        if not is_busy:
            self._admit_next(now_s)

    def _admit_next(self, now_s: float) -> None:
        admission = self._admission
        while admission.waiting.idle and self._table.is_empty:
            sequence = next(iter(admission.waiting.idle))
            # If its blocks are all cached, its turn has overtaken it, perhaps through another
            # gateway. A step for its last few tokens would only delay the turn after that.
            is_needed = admission.find_need(sequence).num_held < len(sequence.hashes)
            if is_needed and admission.fits(sequence):  # Pins and leases do not give way to it.
                admission.admit(sequence, now_s)
                return
            self._drop(sequence.request)

    def _drop(self, request: LiveRequest) -> None:
        # The field tells the gateway not to try another worker.
        message = "is idle, and the worker had no time, room or need for it"
        self._ledger.fail(Failure(request.submission.key, message, invalid_field="priority"))
        self.num_dropped += 1
