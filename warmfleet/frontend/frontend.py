"""Takes a request from any interface to a backend.

`LLM`, batch jobs and every route of a gateway call one `Frontend`. For each request it does this:

1. Admit it, unless the queue is full or the gateway drains.
2. Prepare it (prepare.py) and hash its prompt, on a thread if that takes long.
3. Submit it, and return a `Generation` (generation.py), from which the caller reads the answers.
"""

import asyncio
import contextlib
import dataclasses
import functools
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from warmfleet.advice.adviser import Adviser, LocalAdviser
from warmfleet.advice.runs import cut_head
from warmfleet.api.request import Request
from warmfleet.api.results import ModelInfo, RequestOutput
from warmfleet.cache.hashing import hash_prompt, scope_span
from warmfleet.core import errors
from warmfleet.core.arrays import Tokens
from warmfleet.core.errors import OverloadedError, UnavailableError
from warmfleet.core.gate import Gate
from warmfleet.core.memo import Memo, MemoTable
from warmfleet.core.options import GatewayOptions, PromptOptions
from warmfleet.core.ownership import ForgetOrder, ForgottenCounts, Owner, number_of
from warmfleet.core.spec import FleetSpec
from warmfleet.frontend.admission import NoQuotas, Quotas, RequestQueue
from warmfleet.frontend.advising import Advising, prompt_note
from warmfleet.frontend.budget import Account, Budget, prompt_size
from warmfleet.frontend.fairness import Turns, WorkQueues
from warmfleet.frontend.generation import Generation, deadline_error
from warmfleet.frontend.next_turns import NextTurns
from warmfleet.frontend.observer import Observer, RequestRecord
from warmfleet.frontend.prepare import (
    Preparer,
    settings_digest,
)
from warmfleet.frontend.prepared import Prepared
from warmfleet.frontend.request_log import NotingRefusals, log_end
from warmfleet.frontend.served_models import ServedModels
from warmfleet.models import Checkpoint
from warmfleet.wire.backend import Backend
from warmfleet.wire.generation import Choice, Keep, Priority, RequestKey, Submission
from warmfleet.wire.timeline import Marks

_T = TypeVar("_T")

_QUICK_TOKENS = 16384  # So many are hashed in about a millisecond
_MAX_QUEUED_PROMPTS = 64  # of one call, at a time
_ONE_CHOICE = (Choice(0),)


class _SpecNames:
    """Holds the digests of a spec, which every request needs and which seldom change."""

    def __init__(self, spec: FleetSpec) -> None:
        self.spec = spec
        self.digest = spec.digest()
        self.system_fingerprint = spec.system_fingerprint


@dataclasses.dataclass(slots=True)
class _Ready:
    """Holds a request that is ready to submit: what the gateway keeps, and what a worker gets."""

    prepared: Prepared
    submission: Submission
    marks: Marks
    head: bytes  # of a long prompt's runs, for the table of recent prompts


@dataclasses.dataclass(slots=True, eq=False)
class _Admitted:
    """Stands for a call from its admission until its requests are submitted."""

    tenant: str
    memo: Memo
    arrived_s: float
    dismiss: Callable[["_Admitted"], None]
    is_forgotten: bool = False

    def __enter__(self) -> "_Admitted":
        return self

    def __exit__(self, *exception: object) -> None:
        self.dismiss(self)

    def check(self) -> None:
        """Ends the call if an order to forget has covered it while it waited."""
        if self.is_forgotten:
            raise _forgotten()


class Frontend:
    """Admits, prepares and submits requests, and counts those in flight.

    Build it anywhere, but call its methods on the backend's event loop. With `GatewayOptions` it
    refuses what would pass `max_queued_requests`, and with an account from `budget` it bounds a
    reply. Without them, those bounds are the caller's business. With no `adviser` it keeps a table
    of recent prompts of its own. The frontends of one gateway share `memos`, and so its bound.
    """

    def __init__(
        self,
        backend: Backend,
        checkpoint: Checkpoint,
        options: PromptOptions | None = None,
        observers: Sequence[Observer] = (),
        adviser: Adviser | None = None,
        gate: Gate | None = None,
        memos: MemoTable | None = None,
        quotas: Quotas | None = None,
    ) -> None:
        options = options or PromptOptions()
        spec = backend.spec
        if not backend.enable_prefix_caching:
            # It may be off so that no request's speed tells of an earlier prompt.
            memos = MemoTable(0)
        self.preparer = Preparer(checkpoint, options, spec.max_model_len, memos)
        self._info = ModelInfo(
            name=self.preparer.model_name,
            max_model_len=spec.max_model_len,
            vocab_size=self.preparer.vocab_size,
            block_size=spec.block_size,
            enable_prefix_caching=backend.enable_prefix_caching,
            has_chat_template=self.preparer.template.source is not None,
            eos_token_ids=self.preparer.eos_token_ids,
            fingerprint=spec.model_fingerprint,
            settings_digest=settings_digest(self.preparer, checkpoint, options),
        )
        names = [self.preparer.model_name, *options.served_names]
        self.models = ServedModels(names, backend.adapters)
        self._listed_adapters: object = None  # those that `_info` has
        self.adviser = adviser or LocalAdviser()
        # An `LLM` or a batch job has one caller, so every prompt in its own table is that caller's.
        self._has_one_caller = adviser is None and not isinstance(options, GatewayOptions)
        self.gate = gate or Gate()
        self.budget = Budget()
        self.work_queues = WorkQueues()
        self.draining = False
        self._backend = backend
        self._spec_names = _SpecNames(spec)
        self._observers = tuple(observers)
        self._quotas = quotas or NoQuotas()
        max_queued = options.max_queued_requests if isinstance(options, GatewayOptions) else None
        self._queue = RequestQueue(max_queued, self._quotas)
        self._turns = Turns()
        # A key must be unique, not secret, and asking the system for each would cost far more.
        self._keys = random.Random()
        self.next_turns = NextTurns(backend, self.preparer, self.gate, self.work_queues)
        # An `LLM` or a batch job is never idle while a next turn could still come.
        self._prepares_turns = isinstance(options, GatewayOptions) and backend.enable_prefix_caching
        self._preparing: set[_Admitted] = set()
        self._running: set[Generation] = set()
        self._one_ended = asyncio.Event()  # wakes `drain`
        self._closed = False

    @property
    def info(self) -> ModelInfo:
        """Describes the model, with the weights and the adapters that it has at this moment."""
        spec = self._backend.spec
        if self._info.weights_version != spec.weights_version:
            self._info = dataclasses.replace(
                self._info,
                fingerprint=spec.model_fingerprint,
                sampled_fingerprint=spec.sampled_fingerprint,
                weights_version=spec.weights_version,
            )
        adapters = self.models.adapters
        if adapters is not self._listed_adapters:  # The mapping is replaced on every change.
            self._listed_adapters = adapters
            self._info = dataclasses.replace(self._info, adapters=tuple(adapters.values()))
        return self._info

    @property
    def num_queued(self) -> int:
        """Counts the requests that have no token yet."""
        return self._queue.num_queued

    @property
    def num_active(self) -> int:
        """Counts the requests that are being prepared or are running."""
        return len(self._preparing) + len(self._running)

    async def generate(
        self, request: Request | Prepared, account: Account | None = None
    ) -> RequestOutput:
        """Runs a request to its end, and returns all its answers."""
        with await self.start(request, account) as generation:
            return await generation.result()

    async def start(
        self, request: Request | Prepared, account: Account | None = None
    ) -> Generation:
        """Submits the request. A small one gets to the backend without leaving this task."""
        requests = request if isinstance(request, Prepared) else [request]
        [generation] = await self.start_all(requests, account)
        return generation

    async def start_all(
        self, requests: Sequence[Request] | Prepared, account: Account | None = None
    ) -> list[Generation]:
        """Submits the requests of one call, which differ only in their prompts.

        All are checked before the first is submitted.
        """
        first = requests.request if isinstance(requests, Prepared) else requests[0]
        with self._admit(first) as admitted:
            if not self.gate.is_open:
                await self._wait_for_gate(first)
            self.gate.enter()
            try:
                with self.noting_refusals(first.request_id, first.tenant):
                    ready = await self._prepare_all(requests, admitted, account)
                if len(ready) == 1:
                    return [self._submit(ready[0], account)]
                return await self._submit_all(ready, admitted, account)
            finally:
                self.gate.leave()

    async def tokenize(self, request: Request) -> Tokens:
        """Returns the tokens that `start` would run for the request's prompt."""
        with (
            self._admit(request) as admitted,
            self.noting_refusals(request.request_id, request.tenant),
        ):
            work = functools.partial(self.preparer.tokenize, request, admitted.memo)
            prompt = await self._run(request, self.preparer.is_quick(request), work)
            return prompt.tokens

    async def submission_of(self, request: Request, account: Account) -> Submission:
        """Returns what `start` would submit. Its prompt counts against `account`."""
        with self._admit(request) as admitted:
            [ready] = await self._prepare_all([request], admitted, account)
            return ready.submission

    def check_admission(self, priority: Priority = Priority.ONLINE, tenant: str = "") -> None:
        """Raises what `start` would raise if the queue is full or the gateway drains."""
        if self.draining:
            raise _shutting_down()
        self._queue.check_room(tenant, priority)

    def noting_refusals(
        self, request_id: str | None = None, tenant: str | None = None
    ) -> NotingRefusals:
        """Counts and logs a request that an error in the block keeps from going further."""
        return NotingRefusals(self._observers, request_id, tenant)

    def forget(self, order: ForgetOrder) -> ForgottenCounts:
        """Ends the covered owners' requests, and drops what this process keeps of them."""
        preparing = [each for each in self._preparing if order.covers(each.memo.owner)]
        for admitted in preparing:
            admitted.is_forgotten = True
        running = [each for each in self._running if order.covers(each.prepared.owner)]
        for generation in running:
            generation.abandon(_forgotten())
        counts = {"requests_in_flight": len(preparing) + len(running)}
        counts["next_turns"] = self.next_turns.cancel(order)
        counts |= self.preparer.memos.forget(order)
        Owner.of.cache_clear()  # It remembers salts.
        counts["advice_prompts"] = self.adviser.forget_owners(order)
        return counts

    async def drain(self, grace_s: float) -> None:
        """Refuses new requests, and fails those that have not finished within `grace_s`."""
        self.draining = True
        self.next_turns.cancel(ForgetOrder())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(grace_s):
                while self.num_active:
                    self._one_ended.clear()
                    await self._one_ended.wait()
        self._closed = True
        for generation in list(self._running):
            generation.on_error(_shutting_down())

    def _admit(self, request: Request) -> _Admitted:
        """Refuses the request, or counts it as queued until the end of the `with` block."""
        with self.noting_refusals(request.request_id, request.tenant):
            self.check_admission(request.priority, request.tenant)
        memo = self.preparer.memo_for(request)
        admitted = _Admitted(request.tenant, memo, time.monotonic(), self._dismiss)
        self._queue.add(request.tenant)
        self._preparing.add(admitted)
        return admitted

    def _dismiss(self, admitted: _Admitted) -> None:
        self._queue.remove(admitted.tenant)
        self._preparing.remove(admitted)
        self._one_ended.set()

    async def _wait_for_gate(self, request: Request) -> None:
        """Waits while the weights are being changed, since a prompt's hashes depend on them."""
        try:
            while not self.gate.is_open:
                await asyncio.wait_for(self.gate.opened.wait(), request.timeout_s)
        except TimeoutError:
            raise deadline_error() from None

    async def _run(self, request: Request, is_quick: bool, work: Callable[[], _T]) -> _T:
        """Runs a step of preparing in the tenant's work queue, within the request's deadline."""
        if request.timeout_s is not None and request.timeout_s <= 0:
            raise deadline_error()
        if is_quick:
            return work()
        kind = self.preparer.work_kind(request)
        try:
            async with asyncio.timeout(request.timeout_s):
                return await self.work_queues.run(request.tenant, kind, is_quick, work)
        except TimeoutError:
            raise deadline_error() from None

    async def _prepare_all(
        self, requests: Sequence[Request] | Prepared, admitted: _Admitted, account: Account | None
    ) -> list[_Ready]:
        """Prepares and hashes the requests of one call, one at a time."""
        left = None
        remaining: Iterator[Prepared]
        if isinstance(requests, Prepared):
            remaining = iter([requests])
            is_quick = len(requests.tokens) <= _QUICK_TOKENS
            requests = [requests.request]
        else:
            is_quick = len(requests) == 1 and self.preparer.is_quick(requests[0])
            left = None if is_quick else threading.Event()
            remaining = self.preparer.prepare_each(requests, left, admitted.memo)
        prepare_next = functools.partial(self._next_ready, remaining, admitted)

        all_ready: list[_Ready] = []
        num_tokens = 0
        try:
            for request in requests:
                ready = await self._run(request, is_quick, prepare_next)
                admitted.check()
                if account is not None:
                    account.hold_reply("prompt", prompt_size(ready.prepared))
                    account.hold(sum(len(image.file) for image in ready.submission.images))
                all_ready.append(ready)
                num_tokens += len(ready.submission.prompt)
        finally:
            if left is not None:
                left.set()  # If the caller has gone, this stops a thread that compiles for it.
        await self._quotas.admit(admitted.tenant, num_tokens)
        admitted.check()
        return all_ready

    def _next_ready(self, remaining: Iterator[Prepared], admitted: _Admitted) -> _Ready:
        """Prepares and hashes the next request of a call. It may run on any thread."""
        tokenizing_s = time.monotonic()
        prepared = next(remaining)
        submission = self._submission_for(prepared, admitted.memo)
        head = b""
        if self._may_compare(prepared) and not submission.keeps_nothing:
            head = cut_head(prepared.prompt.compared_tokens, submission.root, admitted.memo)
        marks = Marks(admitted.arrived_s, tokenizing_s, time.monotonic())
        return _Ready(prepared, submission, marks, head)

    def _current_names(self) -> _SpecNames:
        names = self._spec_names
        if names.spec is not self._backend.spec:
            names = _SpecNames(self._backend.spec)
            self._spec_names = names
        return names

    def _may_compare(self, prepared: Prepared) -> bool:
        """Says whether the earlier prompts of the request's scope are from callers it trusts."""
        if prepared.pooling is not None:  # Documents are no turns of a chat, and get no advice.
            return False
        return self._has_one_caller or prepared.is_private

    def _submission_for(self, prepared: Prepared, memo: Memo) -> Submission:
        """Hashes the prompt, and returns the request in the form that a worker gets."""
        request = prepared.request
        names = self._current_names()
        spec = names.spec
        adapter = self.models.digest_of(request.model)
        hashed = prepared.tokens if self._info.enable_prefix_caching else prepared.tokens[:0]
        images = prepared.prompt.image_spans
        spans = [scope_span(request.tenant, prepared.salt, adapter)]
        spans += [image.hash_span() for image in images]
        chain = hash_prompt(names.digest, hashed, spans, spec.block_size, memo)
        retention_s = None if prepared.keeps_nothing else prepared.params.cache_retention_s
        return Submission(
            key=RequestKey(self._keys.getrandbits(63)),
            request_id=request.request_id,
            prompt=prepared.tokens,
            root=chain.root,
            hashes=chain.hashes,
            sampling=prepared.sampling,
            choices=_ONE_CHOICE if prepared.n == 1 else tuple(map(Choice, range(prepared.n))),
            priority=request.priority,
            priority_value=request.priority_value,
            call_token_ids=prepared.call_ids,
            is_private=prepared.is_private,
            states_seed=prepared.params.seed is not None,
            num_updates=spec.num_updates,
            adapter=adapter,
            keep=Keep(number_of(request.tenant), retention_s) if retention_s else None,
            owner=memo.owner,
            share=self._quotas.share_of(request.tenant),
            keeps_nothing=prepared.keeps_nothing,
            pooling=prepared.pooling,
            images=images,
        )

    async def _submit_all(
        self,
        all_ready: Sequence[_Ready],
        admitted: _Admitted,
        account: Account | None,
    ) -> list[Generation]:
        """Submits the requests of one call. If one cannot start, it cancels the others."""
        generations: list[Generation] = []
        queued: deque[Generation] = deque()
        with contextlib.ExitStack() as on_failure:
            for ready in all_ready:
                # A long list goes in a part at a time, which leaves the queue to others too.
                while len(queued) >= _MAX_QUEUED_PROMPTS or (
                    queued and self._queue.is_half_full(ready.prepared.request.tenant)
                ):
                    await queued.popleft().started()
                admitted.check()
                generation = self._submit(ready, account)
                on_failure.enter_context(generation)
                queued.append(generation)
                generations.append(generation)
            on_failure.pop_all()
        return generations

    def _submit(self, ready: _Ready, account: Account | None) -> Generation:
        prepared = ready.prepared
        submission = ready.submission
        if self._closed:
            raise _shutting_down()
        note = prompt_note(submission.key, submission.root, prepared, num_known=0, head=ready.head)
        advising = Advising(
            self.adviser,
            note,
            prepared,
            self.preparer.tokenizer,
            self._info.block_size,
            may_compare=self._may_compare(prepared),
        )
        generation = Generation(
            prepared,
            submission,
            self._backend,
            tokenizer=self.preparer.tokenizer,
            observers=self._observers,
            advising=advising,
            turns=self._turns,
            account=account,
            marks=ready.marks,
            system_fingerprint=self._current_names().system_fingerprint,
            on_dequeued=self._queue.remove,
            on_finished=self._on_finished,
        )
        self._queue.add(prepared.request.tenant)
        self._running.add(generation)
        self.next_turns.on_submitted(submission)
        self.gate.enter()  # The weights must not change until it has finished.
        return generation

    def _on_finished(self, generation: Generation, record: RequestRecord) -> None:
        self._running.discard(generation)
        self.gate.leave()
        self._one_ended.set()
        self._quotas.charge(record.tenant, record.num_generated_tokens)
        for observer in self._observers:
            if record.outcome == "refused":
                is_full = isinstance(generation.error, OverloadedError)
                observer.on_refused("overloaded" if is_full else "invalid", record.tenant)
            observer.on_finished(record)
        log_end(record, record.model or self._info.name, generation.worker)
        if self._prepares_turns and self._may_go_on(record):
            self.next_turns.on_answered(
                generation.prepared,
                generation.submission,
                generation.first_answer_ids,
                has_called=record.has_called,
                num_queued=self.num_queued,
                num_running=len(self._running),
            )

    def _may_go_on(self, record: RequestRecord) -> bool:
        """Says whether someone may wait for the turn after this request, and lets it be cached."""
        is_answered = record.outcome == "completed" and record.priority is Priority.ONLINE
        return is_answered and not record.keeps_nothing and not self.draining


def _forgotten() -> errors.InvalidRequestError:
    # Clients retry a server's error by themselves, which would put the prompt back in the cache.
    problem = "was ended by an order to forget all of its tenant or its cache_salt."
    return errors.InvalidRequestError("request", problem)


def _shutting_down() -> UnavailableError:
    return UnavailableError("This gateway is shutting down.")
