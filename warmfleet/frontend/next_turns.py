"""Has a worker compute the start of a chat's next prompt, in idle time and before that turn comes.

This is for answers that a template writes back differently (written_back.py). It is the gateway's
own work: no observer, quota or adviser hears of it, and if it fails nothing is lost.
"""

import asyncio
import logging
import secrets
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal, TypeAlias

from warmfleet.cache.hashing import hash_prompt, scope_span
from warmfleet.core.errors import InvalidRequestError, WarmfleetError
from warmfleet.core.gate import Gate
from warmfleet.core.memo import Memo
from warmfleet.core.ownership import ForgetOrder
from warmfleet.frontend.fairness import WorkQueues
from warmfleet.frontend.prepare import Preparer
from warmfleet.frontend.prepared import Prepared
from warmfleet.frontend.written_back import may_be_rewritten, written_back
from warmfleet.wire.backend import Backend, Ticket
from warmfleet.wire.generation import (
    Choice,
    EndReason,
    Logprobs,
    Priority,
    RequestKey,
    Sampling,
    Start,
    Submission,
)

# What became of an answer that its template might have written back differently:
#   unchanged   it does not
#   skipped     the gateway was busy
#   prepared    a worker has computed the new form
#   dropped     no worker was idle before the turn came, or in time
NextTurnOutcome: TypeAlias = Literal["unchanged", "skipped", "prepared", "dropped"]

MAX_PENDING = 32  # turns that are being rendered, or wait for a worker
# While requests run, rendering next turns gets so much of a gateway's time, after a first burst.
_SHARE_OF_TIME = 0.01
_BURST_S = 0.25

_log = logging.getLogger(__name__)


class _NextTurn:
    """Is one turn that is being prepared, and the `Sink` of its submission."""

    def __init__(
        self, submission: Submission, on_over: Callable[["_NextTurn", NextTurnOutcome], None]
    ) -> None:
        self.submission = submission  # that of the answered request, until there is a ticket
        self.ticket: Ticket | None = None
        self.task: asyncio.Task[None] | None = None
        self._on_over = on_over

    def is_continued_by(self, request: Submission) -> bool:
        """Says whether a request's prompt begins with all that a worker was asked to prepare."""
        if self.ticket is None:
            return False
        last = len(self.submission.hashes) - 1
        theirs = request.hashes[last : last + 1]
        return theirs.tobytes() == self.submission.hashes[last:].tobytes()

    def cancel(self) -> None:
        """Stops the work, wherever it is."""
        if self.ticket is not None:
            self.ticket.cancel()
        elif self.task is not None:
            self.task.cancel()
        self._on_over(self, "dropped")

    def on_start(self, start: Start) -> None:
        pass

    def on_token(self, choice: int, token_id: int, logprobs: Logprobs | None) -> None:
        pass

    def on_end(self, choice: int, reason: EndReason) -> None:
        self._on_over(self, "prepared")

    def on_error(self, error: WarmfleetError) -> None:
        self._on_over(self, "dropped")


class NextTurns:
    """Prepares the next turns of one frontend's chats. Call it on the event loop."""

    def __init__(
        self, backend: Backend, preparer: Preparer, gate: Gate, work_queues: WorkQueues
    ) -> None:
        self.outcomes: Counter[NextTurnOutcome] = Counter()
        self._backend = backend
        self._preparer = preparer
        self._gate = gate
        self._work_queues = work_queues
        self._pending: set[_NextTurn] = set()
        self._credit_s = _BURST_S  # the time that rendering may still take while requests run
        self._credited_s = time.monotonic()

    def on_answered(
        self,
        prepared: Prepared,
        submission: Submission,
        token_ids: Sequence[int],
        *,
        has_called: bool,
        num_queued: int,
        num_running: int,
    ) -> None:
        """Starts on the turn after a whole answer. The counts are of the other requests."""
        if not (token_ids and may_be_rewritten(self._preparer, prepared, has_called)):
            return
        is_busy = num_queued > 0 or (not self._has_credit() and num_running > 0)
        if is_busy or len(self._pending) >= MAX_PENDING or not self._gate.is_open:
            self.outcomes["skipped"] += 1
            return
        turn = _NextTurn(submission, self._on_over)
        self._pending.add(turn)
        self._gate.enter()  # Its hashes are for the weights of this moment.
        memo = self._preparer.memo_for(prepared.request)
        turn.task = asyncio.create_task(self._start(turn, prepared, token_ids, memo))

    def on_submitted(self, request: Submission) -> None:
        """Drops a turn whose real request has come, and now computes those blocks itself."""
        if self._pending:
            for turn in [each for each in self._pending if each.is_continued_by(request)]:
                turn.cancel()

    def cancel(self, order: ForgetOrder) -> int:
        """Drops the turns of the owners that `order` covers, and returns how many they were."""
        covered = [turn for turn in self._pending if order.covers(turn.submission.owner)]
        for turn in covered:
            turn.cancel()
        return len(covered)

    def _has_credit(self) -> bool:
        now_s = time.monotonic()
        earned_s = (now_s - self._credited_s) * _SHARE_OF_TIME
        self._credit_s = min(max(self._credit_s, -_BURST_S) + earned_s, _BURST_S)
        self._credited_s = now_s
        return self._credit_s > 0

    async def _start(
        self, turn: _NextTurn, prepared: Prepared, token_ids: Sequence[int], memo: Memo
    ) -> None:
        answered = turn.submission

        def render() -> tuple[Submission | None, float]:
            began_s = time.thread_time()
            submission = self._submission_after(prepared, answered, token_ids, memo)
            return submission, time.thread_time() - began_s

        try:
            tenant = prepared.request.tenant
            submission, spent_s = await self._work_queues.run(tenant, "next_turn", False, render)
            self._credit_s -= spent_s
            if submission is None:
                self._on_over(turn, "unchanged")
            else:
                turn.submission = submission
                turn.ticket = self._backend.submit(submission, turn)
        except Exception:
            _log.exception("A next turn could not be prepared.")
            self._on_over(turn, "dropped")

    def _submission_after(
        self, prepared: Prepared, answered: Submission, token_ids: Sequence[int], memo: Memo
    ) -> Submission | None:
        """Returns the work that prepares the next turn, or None if that needs none."""
        block_size = self._backend.spec.block_size
        try:
            prompt = written_back(self._preparer, prepared, token_ids, memo, block_size)
        except InvalidRequestError:  # The real turn would be refused too.
            return None
        if prompt is None:
            return None
        spans = [scope_span(prepared.request.tenant, prepared.salt, answered.adapter)]
        spans += [image.hash_span() for image in prompt.image_spans]
        chain = hash_prompt(self._backend.spec.digest(), prompt.tokens, spans, block_size, memo)
        return replace(
            answered,
            key=RequestKey(secrets.randbits(63)),
            prompt=prompt.tokens,
            hashes=chain.hashes,
            images=prompt.image_spans,
            sampling=Sampling(max_tokens=0),
            choices=(Choice(0),),
            priority=Priority.IDLE,
            keep=None,
        )

    def _on_over(self, turn: _NextTurn, outcome: NextTurnOutcome) -> None:
        if turn in self._pending:
            self._pending.remove(turn)
            self._gate.leave()
            self.outcomes[outcome] += 1
