"""Follows one running request: takes its tokens from the backend, and hands them to one reader."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from warmfleet.api.limits import MAX_UNREAD_TOKENS
from warmfleet.api.results import Chunk, CompletionOutput, RequestOutput, TokenLogprobs, Usage
from warmfleet.cache.hashing import enter_spans, hash_blocks
from warmfleet.chat.tokenizer import Tokenizer
from warmfleet.core.arrays import Hashes
from warmfleet.core.errors import (
    DeadlineExceededError,
    InvalidRequestError,
    OverloadedError,
    WarmfleetError,
)
from warmfleet.frontend import budget
from warmfleet.frontend.advising import Advising
from warmfleet.frontend.answer import Answer, describe_output, describe_prompt
from warmfleet.frontend.budget import Account
from warmfleet.frontend.fairness import Turns
from warmfleet.frontend.observer import Observer, Outcome, RequestRecord
from warmfleet.frontend.prepared import Prepared
from warmfleet.wire.backend import Backend, Ticket
from warmfleet.wire.cache_report import CacheReport
from warmfleet.wire.generation import EndReason, Logprobs, Start, Submission
from warmfleet.wire.placement import Attempt
from warmfleet.wire.timeline import Marks

# A caller whose own clock runs out hangs up a moment before our timer fires.
_DEADLINE_SLACK_S = 0.05


@dataclass(slots=True)
class _EndedTicket:
    """Stands for the ticket of a request that has ended."""

    worker: int | None
    attempts: list[Attempt] = field(default_factory=list)
    num_preemptions: int = 0

    def cancel(self, choice: int | None = None) -> None:
        pass


class Generation:
    """Submits a request to the backend, and gives its answers as chunks or as one result.

    Read it once: iterate over it, or await `result`. Use it in a `with` block, or `close` it.

    The `on_*` methods are the backend's `Sink`. They never wait for the reader: what it has not
    read is joined into one chunk for each choice.
    """

    def __init__(
        self,
        prepared: Prepared,
        submission: Submission,
        backend: Backend,
        *,
        tokenizer: Tokenizer,
        observers: Sequence[Observer],
        advising: Advising,
        turns: Turns,
        account: Account | None,
        marks: Marks,
        system_fingerprint: str,
        on_dequeued: Callable[[str], None],  # is given the tenant
        on_finished: Callable[["Generation", RequestRecord], None],
    ) -> None:
        self.prepared = prepared
        self.error: WarmfleetError | None = None
        self.keeps_nothing = submission.keeps_nothing
        self.submission = submission
        self._block_size = backend.spec.block_size
        self._weights_version = backend.spec.weights_version
        self._system_fingerprint = system_fingerprint
        self._tokenizer = tokenizer
        self._observers = observers
        self._advising = advising
        self._closing: Chunk | None = None  # the stream's last chunk, while it waits for advice
        self._marks = marks
        self._on_dequeued = on_dequeued
        self._on_finished = on_finished
        self._turns = turns
        self._account = account
        self._has_sent = False
        self._sent_bytes = 0  # of the last chunk, which is held until the reader is back
        stop_ids = frozenset(prepared.sampling.stop_token_ids)
        self._answers = [Answer(i, prepared, tokenizer, stop_ids) for i in range(prepared.n)]
        self._num_running = prepared.n
        self._num_tokens = 0
        self._reader_limit: int | None = None  # what `_num_tokens` may reach before the next read
        self._unread: deque[Answer] = deque()  # the answers that have something to take
        self._start: Start | None = None
        self._prompt_logprobs_due = prepared.sampling.prompt_logprobs is not None
        self._done = False
        self._waiter: asyncio.Future[None] | None = None
        self._loop = asyncio.get_running_loop()
        self._ticket: Ticket = backend.submit(submission, self)
        self._timer: asyncio.TimerHandle | None = None
        timeout_s = prepared.request.timeout_s
        if timeout_s is not None:
            left_s = marks.arrived_s + timeout_s - time.monotonic()
            self._timer = self._loop.call_later(left_s, self.on_error, deadline_error())

    @property
    def worker(self) -> int | None:
        """Returns the id of the worker that it was last sent to, or None outside a fleet."""
        return self._ticket.worker

    @property
    def first_answer_ids(self) -> Sequence[int]:
        """Returns the tokens that its first choice has so far."""
        return self._answers[0].token_ids

    @property
    def cache_report(self) -> CacheReport:
        """Returns what the cache did for the prompt. Call it only once it has `started`."""
        assert self._start is not None
        return self._start.report

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels whatever still runs."""
        if self._done:
            return
        if self._timer and self._timer.when() - self._loop.time() < _DEADLINE_SLACK_S:
            self.on_error(deadline_error())
        else:
            self._end("cancelled", WarmfleetError("The request was cancelled."))

    def abandon(self, error: WarmfleetError) -> None:
        """Ends the request with `error`, and lets nothing of it be kept."""
        self.keeps_nothing = True
        self._end("cancelled", error)

    async def started(self) -> None:
        """Waits until a worker has taken the prompt, or raises why none will."""
        while self._start is None:
            await self._wait()

    async def result(self) -> RequestOutput:
        """Waits for every choice to end, and returns the whole answers."""
        while self._num_running:
            await self._wait()
        assert self._start is not None
        outputs = []
        for answer in self._answers:
            output = answer.take(CompletionOutput)
            if self.prepared.sampling.logprobs is not None:
                output.logprobs = await self._take_logprobs(answer, output.token_ids)
            outputs.append(output)
        return RequestOutput(
            request_id=self.prepared.request.request_id,
            prompt=self.prepared.prompt_text,
            prompt_token_ids=self.prepared.tokens.tolist(),
            outputs=outputs,
            cache_report=self._start.report,
            pooled=self._start.pooled,
            prompt_logprobs=await self._take_prompt_logprobs()
            if self._prompt_logprobs_due
            else None,
            cache_retention_s=self._retention_s(),
            cache_advice=await self._advising.advice(),
            weights_version=self._weights_version,
            system_fingerprint=self._system_fingerprint,
            adapter_digest=self.submission.adapter,
            notes=self.prepared.notes,
        )

    def __aiter__(self) -> Self:
        self._reader_limit = self._num_tokens + MAX_UNREAD_TOKENS
        return self

    async def __anext__(self) -> Chunk:
        # The reader is back, so the last chunk has been sent and no longer counts.
        if self._account is not None:
            self._account.release_reply(self._sent_bytes)
        self._sent_bytes = 0
        if self._closing is not None:
            chunk = self._closing
            self._closing = None
            return await self._with_totals(chunk)
        has_turn = not self._has_sent  # A first chunk goes at once.
        while not (self._unread and has_turn):
            if self._unread:
                await self._turns.take()
                has_turn = True
            elif self._num_running:
                await self._wait()
            else:
                raise StopAsyncIteration
        self._has_sent = True
        answer = self._unread.popleft()
        self._sent_bytes = answer.unread_bytes
        answer.unread_bytes = 0
        is_last = not (self._num_running or self._unread)
        self._reader_limit = self._num_tokens + MAX_UNREAD_TOKENS
        chunk = answer.take(Chunk)
        if self.prepared.sampling.logprobs is not None:
            chunk.logprobs = await self._take_logprobs(answer, chunk.token_ids)
        if self._prompt_logprobs_due:
            chunk.prompt_logprobs = await self._take_prompt_logprobs()
        if not is_last:
            return chunk
        if chunk.token_ids and self._advising.is_pending:
            # No token should wait for advice, so the end follows in a chunk of its own.
            self._closing = chunk.split_end()
            return chunk
        return await self._with_totals(chunk)

    async def _with_totals(self, chunk: Chunk) -> Chunk:
        """Adds what is known about the whole request to the stream's last chunk."""
        chunk.cache_report = self.cache_report
        chunk.usage = Usage(
            prompt_tokens=len(self.prepared.tokens),
            completion_tokens=self._num_tokens,
            cached_tokens=self.cache_report.num_cached_tokens,
            reasoning_tokens=sum(answer.reasoning_tokens for answer in self._answers),
            cache_retention_s=self._retention_s(),
        )
        chunk.weights_version = self._weights_version
        chunk.system_fingerprint = self._system_fingerprint
        chunk.notes = self.prepared.notes
        chunk.cache_advice = await self._advising.advice()
        return chunk

    def _retention_s(self) -> int | None:
        """Returns how long the prompt is kept, or None if the request did not ask for that."""
        keep = self.submission.keep
        if keep is None:
            return None
        is_kept = self._start is not None and self._start.is_kept
        return keep.seconds if is_kept else 0

    async def _take_logprobs(self, answer: Answer, token_ids: list[int]) -> list[TokenLogprobs]:
        """Describes the log-probabilities of the tokens that were just taken from an answer."""
        runs = answer.logprobs
        answer.logprobs = []
        return await describe_output(self._tokenizer, token_ids, runs)

    async def _take_prompt_logprobs(self) -> list[TokenLogprobs | None]:
        assert self._start is not None
        self._prompt_logprobs_due = False
        scores = self._start.prompt_logprobs
        return await describe_prompt(self._tokenizer, self.prepared.tokens, scores)

    def _wait(self) -> asyncio.Future[None]:
        """Returns a future that the next event resolves, or raises the error that ended it all."""
        if self.error is not None:
            raise self.error
        self._waiter = self._loop.create_future()
        return self._waiter

    def _wake(self) -> None:
        waiter = self._waiter
        self._waiter = None
        if waiter is not None and not waiter.done():
            waiter.set_result(None)

    def _note_unread(self, answer: Answer) -> None:
        answer.is_listed = True
        self._unread.append(answer)
        if self._reader_limit is not None:  # A caller of `result` waits only for the end.
            self._wake()

    def _hold(self, field: str, num_bytes: int) -> bool:
        """Counts bytes against the reply. If it may not grow, ends the request and says False."""
        try:
            if self._account is not None:
                self._account.hold_reply(field, num_bytes)
        except WarmfleetError as error:
            self._end("cancelled", error)
            return False
        return True

    def on_start(self, start: Start) -> None:
        """Notes that a worker has begun, and tells the observers and the adviser."""
        if start.prompt_logprobs is not None:
            size = budget.alternatives_size(self._tokenizer, start.prompt_logprobs)
            if not self._hold("prompt", size * budget.prompt_copies(self.prepared)):
                return
        self._start = start
        marks = self._marks
        marks.started_s = time.monotonic()
        marks.queued_s = start.queued_s
        marks.fetch_s = start.fetch_s
        if not self.keeps_nothing:
            self._advising.on_start(start.report)
        for observer in self._observers:
            observer.on_started(start, self._observed_hashes(), len(self.prepared.tokens))
        self._wake()

    def on_token(self, choice: int, token_id: int, logprobs: Logprobs | None) -> None:
        """Adds a token to its choice, and ends the choice if that completes a stop string."""
        now_s = time.monotonic()
        answer = self._answers[choice]
        if self._account is not None:
            size = budget.TEXT_BYTES * len(self._tokenizer.token_bytes(token_id))
            if logprobs is not None:
                size += budget.position_size(self._tokenizer, logprobs)
            # The token itself is kept even once it is sent, in case the request must move.
            if not self._hold("max_tokens", budget.TOKEN_BYTES + size):
                return
            answer.unread_bytes += size
        if not self._num_tokens:
            self._on_dequeued(self.prepared.request.tenant)
            self._marks.first_token_s = now_s
            for observer in self._observers:
                observer.on_first_token(now_s - self._marks.arrived_s)
        self._num_tokens += 1
        last_s = answer.last_token_s
        answer.last_token_s = now_s
        for observer in self._observers:
            observer.on_token(None if last_s is None else now_s - last_s)
        if logprobs is not None:
            answer.logprobs.append(logprobs)
        if answer.add(token_id):
            # A worker knows no stop strings, so it has to be told.
            self._ticket.cancel(choice)
            self.on_end(choice, EndReason.STOP)
        elif not answer.is_listed:
            self._note_unread(answer)
        elif self._reader_limit is not None and self._num_tokens > self._reader_limit:
            self._drop_reader()

    def on_end(self, choice: int, reason: EndReason) -> None:
        """Ends one choice, and with the last of them the request."""
        answer = self._answers[choice]
        answer.finish("stop" if reason is EndReason.STOP else "length")
        if not answer.is_listed:
            self._note_unread(answer)
        self._num_running -= 1
        if not self._num_running:
            self._end("completed")

    def on_error(self, error: WarmfleetError) -> None:
        """Ends the request with an error, which its reader gets next."""
        if isinstance(error, DeadlineExceededError):
            self._end("deadline", error)
        elif isinstance(error, InvalidRequestError | OverloadedError) and self._start is None:
            self._end("refused", error)
        else:
            self._end("failed", error)

    def _drop_reader(self) -> None:
        """Ends a stream whose reader is too far behind, and frees what it has not read."""
        while self._unread:
            answer = self._unread.pop()
            answer.take(Chunk)
            answer.logprobs.clear()
        problem = f"The stream's reader fell more than {MAX_UNREAD_TOKENS} tokens behind."
        self._end("cancelled", OverloadedError(problem))

    def _observed_hashes(self) -> Hashes:
        """Returns the hashes that observers may keep."""
        hashes = self.submission.hashes
        return hashes[:0] if self.keeps_nothing else hashes

    def _hash_with_answer(self) -> Hashes:
        """Returns the block hashes of the prompt followed by its first choice's tokens."""
        known = self.submission.hashes
        prompt = self.prepared.tokens
        parent = known[-1].tobytes() if len(known) else self.submission.root
        start = len(known) * self._block_size
        # An image may start in the prompt's last block, which only the answer fills.
        spans = [image.hash_span() for image in self.submission.images if image.start >= start]
        rest = [*prompt[start:].tolist(), *self._answers[0].token_ids]
        later = hash_blocks(enter_spans(parent, spans), rest, self._block_size)
        return np.concatenate([known, later])

    def _end(self, outcome: Outcome, error: WarmfleetError | None = None) -> None:
        """Ends the request, once, however many reasons for that arrive."""
        if self._done:
            return
        self._done = True
        self.error = error
        if error is not None:
            self._ticket.cancel()
        if self._timer is not None:
            self._timer.cancel()
        if not self._num_tokens:
            self._on_dequeued(self.prepared.request.tenant)
        if not self.keeps_nothing:
            self._advising.on_end(self._answers[0].token_ids)
        self._on_finished(self, self._record(outcome))
        # A backend's ticket refers to its sink. That cycle would hold the prompt in memory until
        # the garbage collector next ran.
        self._ticket = _EndedTicket(self._ticket.worker)
        self._wake()

    def _record(self, outcome: Outcome) -> RequestRecord:
        request = self.prepared.request
        marks = self._marks
        marks.ended_s = time.monotonic()
        marks.attempts = self._ticket.attempts
        marks.num_preemptions = self._ticket.num_preemptions
        return RequestRecord(
            request_id=request.request_id,
            outcome=outcome,
            priority=request.priority,
            arrived_s=marks.arrived_s,
            duration_s=marks.ended_s - marks.arrived_s,
            hashes=self._observed_hashes(),
            hash_with_answer=self._hash_with_answer,
            num_prompt_tokens=len(self.prepared.tokens),
            num_generated_tokens=self._num_tokens,
            num_choices=self.prepared.n,
            report=None if self._start is None else self._start.report,
            has_stopped=self._answers[0].finish_reason == "stop",
            has_called=self._answers[0].has_called,
            marks=marks,
            tenant=request.tenant,
            model=request.model,
            owner=self.submission.owner,
            keeps_nothing=self.keeps_nothing,
            traceparent=request.traceparent,
        )


def deadline_error() -> DeadlineExceededError:
    """Returns the error for a request whose time is up."""
    return DeadlineExceededError("The deadline passed before the answer was complete.")
