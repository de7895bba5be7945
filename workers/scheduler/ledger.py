"""Each request's life, from its submission through its start to its last choice's end."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from warmfleet.core.arrays import Ints, Longs, Tokens
from warmfleet.wire.cache_report import CacheReport
from warmfleet.wire.generation import (
    End,
    EndReason,
    Failure,
    Logprobs,
    RequestKey,
    Start,
    StepOutput,
    Submission,
)
from warmfleet.workers.scheduler.admission import Admission
from warmfleet.workers.scheduler.kernels import NO_SLOT
from warmfleet.workers.scheduler.requests import (
    Limits,
    LiveRequest,
    Sequence,
    State,
    TokenConstraint,
    add_reports,
    new_request,
)

_NO_TOKENS = np.empty(0, np.int64), np.empty(0, np.int32), np.empty(0, np.int32)


@dataclass(slots=True)
class OutputBuffer:
    """What the scheduler has to tell, until it is asked. It holds one step's tokens."""

    starts: list[Start] = field(default_factory=list)
    tokens: tuple[Longs, Ints, Tokens] = _NO_TOKENS  # keys, choices and token ids
    logprobs: dict[int, Logprobs] = field(default_factory=dict)
    ends: list[End] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)


def is_empty(output: StepOutput) -> bool:
    return not (len(output.keys) or output.starts or output.ends or output.failures)


class Ledger:
    """One sequence computes a request's prompt. The others are its forks, or wait for it."""

    def __init__(self, limits: Limits, admission: Admission) -> None:
        self._limits = limits
        self._admission = admission
        self.requests: dict[RequestKey, LiveRequest] = {}
        self.num_scoring = 0  # requests that still need their prompt's log-probabilities
        self.stop_counts = np.zeros(limits.vocab_size, np.int32)  # requests, by stop token
        self.num_sequences = 0
        self.outbox = OutputBuffer()
        self.unsettled: dict[RequestKey, Submission] = {}  # whose prompts are not written yet
        self.accepted: list[int] = []
        self.settled: list[int] = []
        self.prompt_tokens = CacheReport()  # over the requests that started here

    def take_output(self) -> StepOutput:
        news, self.outbox = self.outbox, OutputBuffer()
        ends, failures = tuple(news.ends), tuple(news.failures)
        return StepOutput(tuple(news.starts), *news.tokens, news.logprobs, ends, failures)

    def accept(self, submission: Submission) -> None:
        """`add` or `settle` must follow, now or later."""
        self.unsettled[submission.key] = submission
        self.accepted.append(submission.key)

    def settle(self, key: RequestKey) -> None:
        del self.unsettled[key]
        self.settled.append(key)

    def add(
        self, submission: Submission, constraints: Mapping[int, TokenConstraint], now_s: float
    ) -> None:
        """Queues a submission that has passed `check_submission`."""
        request = new_request(submission, constraints, self._limits, now_s)
        self.requests[submission.key] = request
        self.num_scoring += request.scores is not None
        for token_id in request.stop_token_ids:
            self.stop_counts[token_id] += 1
        self.num_sequences += len(request.sequences)
        self._admission.enqueue(request.sequences[0])

    def start(self, request: LiveRequest, prefill_tokens_per_s: float) -> None:
        """Call it when the prompt is written."""
        submission = request.submission
        assert request.reuse is not None
        if request.may_reuse:
            block_size = self._limits.block_size
            report = request.reuse.report(len(submission.prompt), request.hint, block_size)
        else:
            report = CacheReport(miss_bypassed=len(submission.prompt))
        if not request.is_resumed:
            self.prompt_tokens = add_reports(self.prompt_tokens, report)
        saved_s = report.num_cached_tokens / prefill_tokens_per_s if prefill_tokens_per_s else 0.0
        is_kept = request.is_cacheable and self._admission.keep(submission)
        self.outbox.starts.append(
            Start(submission.key, report, request.queued_s, saved_s, request.scores, is_kept)
        )
        self._settle(request)
        for sequence in reversed(request.sequences):
            if sequence.state is State.HELD:
                self._admission.enqueue(sequence, front=True)

    def end(self, sequence: Sequence, reason: EndReason) -> None:
        self.outbox.ends.append(End(sequence.request.submission.key, sequence.choice, reason))
        if reason is EndReason.STOP:
            self._admission.slots.note_stop(sequence)
        self._drop(sequence)

    def fail(self, failure: Failure) -> None:
        self.outbox.failures.append(failure)
        self.cancel(failure.key)

    def cancel(self, key: RequestKey, choice: int | None = None) -> None:
        if (request := self.requests.get(key)) is None:
            return
        # Last first: a fork goes before its leader, and nothing held is queued only to be dropped.
        for sequence in request.sequences[::-1]:
            if choice is None or sequence.choice == choice:
                self._drop(self._hand_over(sequence))
                if choice is not None:
                    return

    def _hand_over(self, sequence: Sequence) -> Sequence:
        """The sequence to drop. A leader with forks stays, as one of them: they are still equal."""
        if not sequence.forks:
            return sequence
        fork = sequence.forks[-1]
        sequence.choice, fork.choice = fork.choice, sequence.choice
        self._admission.slots.trade_tokens(sequence, fork)
        return fork

    def _drop(self, sequence: Sequence) -> None:
        request, was_fork = sequence.request, sequence.state is State.FORK
        self._admission.remove(sequence)
        request.sequences.remove(sequence)
        self.num_sequences -= 1
        if was_fork:
            leader = next(each for each in request.sequences if sequence in each.forks)
            leader.forks.remove(sequence)
            if leader.slot != NO_SLOT:
                self._admission.slots.relink(leader)
        elif not request.sequences:
            self._retire(request)
        elif not request.has_started and request.sequences[0].state is State.HELD:
            self._admission.enqueue(request.sequences[0], front=True)

    def _retire(self, request: LiveRequest) -> None:
        del self.requests[request.submission.key]
        for token_id in request.stop_token_ids:
            self.stop_counts[token_id] -= 1
        if not request.has_started:
            self._settle(request)

    def _settle(self, request: LiveRequest) -> None:
        self.num_scoring -= request.scores is not None
        request.has_started, request.scores = True, None
        self.settle(request.submission.key)
