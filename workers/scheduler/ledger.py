"""Follows each request from its submission to its last choice's end, and gathers the output."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from warmfleet.core.arrays import Ints, Longs, Tokens
from warmfleet.wire.cache_report import CacheReport
from warmfleet.wire.generation import (
    End,
    EndReason,
    Failure,
    ImageWanted,
    Logprobs,
    RequestKey,
    Start,
    StepOutput,
    Submission,
)
from warmfleet.workers.scheduler.admission import Admission
from warmfleet.workers.scheduler.batch_table import BatchTable
from warmfleet.workers.scheduler.kernels import NO_ROW
from warmfleet.workers.scheduler.requests import (
    Limits,
    LiveRequest,
    Sequence,
    State,
    TokenConstraint,
    add_reports,
    new_request,
)


class NewTokens(NamedTuple):
    """The tokens that one step has generated. The three arrays have one length."""

    keys: Longs
    choices: Ints
    token_ids: Tokens
    logprobs: dict[int, Logprobs]  # by index into the arrays


class PromptNews(NamedTuple):
    """The keys of the submissions that placement has to hear about."""

    accepted: tuple[int, ...]  # have arrived here
    settled: tuple[int, ...]  # have their prompts written, or never will


_NO_TOKENS = NewTokens(np.empty(0, np.int64), np.empty(0, np.int32), np.empty(0, np.int32), {})


@dataclass(slots=True)
class _Outbox:
    """What the scheduler has to tell, until it is asked. It holds one step's tokens."""

    starts: list[Start] = field(default_factory=list)
    tokens: NewTokens = _NO_TOKENS
    ends: list[End] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    wanted_images: list[ImageWanted] = field(default_factory=list)


class Ledger:
    """Keeps the live requests, and queues or drops their sequences as they start and end.

    One sequence computes a request's prompt. The others are its forks, or wait for it. A submission
    is *accepted* when it arrives, and *settled* once its prompt is written or never will be.
    """

    def __init__(self, limits: Limits, table: BatchTable, admission: Admission) -> None:
        self._limits = limits
        self._table = table
        self._admission = admission
        self.requests: dict[RequestKey, LiveRequest] = {}
        self.unsettled: dict[RequestKey, Submission] = {}
        self.num_sequences = 0
        self.num_scoring = 0  # requests that still need their prompt's log-probabilities
        self.num_with_images = 0  # requests
        self.stop_counts = np.zeros(limits.vocab_size, np.int32)  # requests, by stop token
        self.prompt_tokens = CacheReport()  # over the requests that started here
        self.num_generated_tokens = 0
        self._outbox = _Outbox()
        self._accepted: list[int] = []
        self._settled: list[int] = []

    def take_output(self) -> StepOutput:
        """Returns all that has happened to requests since the last call."""
        outbox = self._outbox
        self._outbox = _Outbox()
        return StepOutput(
            starts=tuple(outbox.starts),
            keys=outbox.tokens.keys,
            choices=outbox.tokens.choices,
            token_ids=outbox.tokens.token_ids,
            logprobs=outbox.tokens.logprobs,
            ends=tuple(outbox.ends),
            failures=tuple(outbox.failures),
            wanted_images=tuple(outbox.wanted_images),
        )

    def take_prompt_news(self) -> PromptNews:
        """Returns the submissions that were accepted or settled since the last call."""
        news = PromptNews(tuple(self._accepted), tuple(self._settled))
        self._accepted.clear()
        self._settled.clear()
        return news

    def accept(self, submission: Submission) -> None:
        """Notes a submission's arrival. `add` or `settle` must follow, now or later."""
        self.unsettled[submission.key] = submission
        self._accepted.append(submission.key)

    def settle(self, key: RequestKey) -> None:
        """Notes that a submission's prompt is written, or never will be."""
        del self.unsettled[key]
        self._settled.append(key)

    def add(
        self, submission: Submission, constraints: Mapping[int, TokenConstraint], now_s: float
    ) -> None:
        """Queues a submission that has passed `check_submission`."""
        request = new_request(submission, constraints, self._limits, now_s)
        self.requests[submission.key] = request
        if request.scores is not None:
            self.num_scoring += 1
        self.num_with_images += bool(submission.images)
        for token_id in request.stop_token_ids:
            self.stop_counts[token_id] += 1
        self.num_sequences += len(request.sequences)
        self._admission.enqueue(request.sequences[0])

    def start(self, request: LiveRequest, prefill_tokens_per_s: float) -> None:
        """Reports that a request's prompt is written, and queues the choices that waited for it."""
        submission = request.submission
        report = request.cache_report(self._limits.block_size)
        if request.counts_in_hit_rate:
            self.prompt_tokens = add_reports(self.prompt_tokens, report)
        saved_s = report.num_cached_tokens / prefill_tokens_per_s if prefill_tokens_per_s else 0.0
        is_kept = request.leaves_blocks and self._admission.keep(submission)
        start = Start(
            key=submission.key,
            report=report,
            queued_s=request.queued_s,
            saved_s=saved_s,
            prompt_logprobs=request.scores,
            is_kept=is_kept,
            fetch_s=dict(request.fetch_s),
            pooled=request.pooled,
        )
        self._outbox.starts.append(start)
        self._settle_request(request)
        for sequence in reversed(request.sequences):
            if sequence.state is State.HELD:
                self._admission.enqueue(sequence, front=True)

    def want_image(self, wanted: ImageWanted) -> None:
        """Asks a request's gateway for the file of an image."""
        self._outbox.wanted_images.append(wanted)

    def add_tokens(self, tokens: NewTokens) -> None:
        """Reports a step's tokens. The output must be taken before the next step's come."""
        self._outbox.tokens = tokens
        self.num_generated_tokens += len(tokens.keys)

    def end(self, sequence: Sequence, reason: EndReason) -> None:
        """Reports that a choice is finished, and frees its sequence."""
        key = sequence.request.submission.key
        self._outbox.ends.append(End(key, sequence.choice, reason, sequence.num_preemptions))
        if reason is EndReason.STOP:
            self._table.note_stop(sequence)
        self._drop(sequence)

    def fail(self, failure: Failure) -> None:
        """Reports a failure, and cancels its request if that is queued or running."""
        self._outbox.failures.append(failure)
        self.cancel(failure.key)

    def cancel(self, key: RequestKey, choice: int | None = None) -> None:
        """Drops one choice of a request, or all of them. It reports nothing."""
        request = self.requests.get(key)
        if request is None:
            return
        # Last first: a fork goes before its leader, and nothing held is queued only to be dropped.
        for sequence in request.sequences[::-1]:
            if choice is None or sequence.choice == choice:
                self._drop(self._swap_with_fork(sequence))
                if choice is not None:
                    return

    def _swap_with_fork(self, sequence: Sequence) -> Sequence:
        """Returns the sequence to drop when this one is cancelled.

        A leader and its forks are still equal, so it stays as one of them, and that fork goes.
        """
        if not sequence.forks:
            return sequence
        fork = sequence.forks[-1]
        sequence.choice, fork.choice = fork.choice, sequence.choice
        self._table.trade_tokens(sequence, fork)
        return fork

    def _drop(self, sequence: Sequence) -> None:
        request = sequence.request
        was_fork = sequence.state is State.FORK
        self._admission.remove(sequence)
        request.sequences.remove(sequence)
        self.num_sequences -= 1
        if was_fork:
            leader = next(each for each in request.sequences if sequence in each.forks)
            leader.forks.remove(sequence)
            if leader.row != NO_ROW:
                self._table.relink(leader)
        elif not request.sequences:
            self._retire(request)
        elif not request.has_started and request.sequences[0].state is State.HELD:
            # It was to compute the prompt, so the next one has to.
            self._admission.enqueue(request.sequences[0], front=True)

    def _retire(self, request: LiveRequest) -> None:
        del self.requests[request.submission.key]
        self.num_with_images -= bool(request.submission.images)
        for token_id in request.stop_token_ids:
            self.stop_counts[token_id] -= 1
        if not request.has_started:
            self._settle_request(request)

    def _settle_request(self, request: LiveRequest) -> None:
        if request.scores is not None:
            self.num_scoring -= 1
        request.scores = None
        request.has_started = True
        self.settle(request.submission.key)
