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
import logging
import secrets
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
from warmfleet.core.errors import OverloadedError, UnavailableError, WarmfleetError
from warmfleet.core.gate import Gate
from warmfleet.core.memo import Memo, MemoTable
from warmfleet.core.options import GatewayOptions, PromptOptions
from warmfleet.core.ownership import ForgetOrder, ForgottenCounts, Owner
from warmfleet.core.spec import FleetSpec
from warmfleet.core.tenants import tenant_label
from warmfleet.frontend.admission import NoQuotas, Quotas, RequestQueue
from warmfleet.frontend.advising import Advising, prompt_note
from warmfleet.frontend.budget import Account, Budget, prompt_size
from warmfleet.frontend.fairness import Turns, WorkKind, WorkQueues
from warmfleet.frontend.generation import Generation, deadline_error
from warmfleet.frontend.observer import Observer, Refusal, RequestRecord
from warmfleet.frontend.prepare import (
    Preparer,
    is_request_id,
    may_compile,
    owner_of,
    settings_digest,
)
from warmfleet.frontend.prepared import Prepared
from warmfleet.frontend.served_models import ServedModels
from warmfleet.models import Checkpoint
from warmfleet.wire.backend import Backend
from warmfleet.wire.generation import Choice, Keep, Priority, RequestKey, Submission, tenant_number
from warmfleet.wire.timeline import Marks

_log = logging.getLogger(__name__)
_T = TypeVar("_T")

# A spec changes only with the weights, and its digest is needed for every request.
_digest_of = functools.lru_cache(64)(FleetSpec.digest)

_QUICK_TOKENS = 16384  # So many are hashed in about a millisecond
_MAX_QUEUED_PROMPTS = 64  # of one call, at a time
_REFUSALS: dict[type[WarmfleetError], Refusal] = {  # subclasses first
    errors.TooLargeError: "too_large",
    errors.InvalidRequestError: "invalid",
    errors.AuthenticationError: "unauthenticated",
    errors.RateLimitedError: "rate_limited",
    OverloadedError: "overloaded",
    UnavailableError: "draining",
}


@dataclasses.dataclass(frozen=True, slots=True)
class _Ready:
    """Holds a request that is ready to submit: what the gateway keeps, and what a worker gets."""

    prepared: Prepared
    submission: Submission
    marks: Marks
    head: bytes  # of a long prompt's runs, for the table of recent prompts


@dataclasses.dataclass(slots=True, eq=False)
class _Admitted:
    """Stands for a call from its admission until its requests are submitted."""

    owner: Owner
    memo: Memo
    arrived_s: float
    is_forgotten: bool = False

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
        self._observers = tuple(observers)
        self._quotas = quotas or NoQuotas()
        max_queued = options.max_queued_requests if isinstance(options, GatewayOptions) else None
        self._queue = RequestQueue(max_queued, self._quotas)
        self._turns = Turns()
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
        with self._admitted(first) as admitted:
            await self._enter_gate(first)
            try:
                with self.noting_refusals(first.request_id, first.tenant):
                    ready = await self._prepare_all(requests, admitted, account)
                return await self._submit_all(ready, admitted, account)
            finally:
                self.gate.leave()

    async def tokenize(self, request: Request) -> Tokens:
        """Returns the tokens that `start` would run for the request's prompt."""
        with (
            self._admitted(request) as admitted,
            self.noting_refusals(request.request_id, request.tenant),
        ):
            work = functools.partial(self.preparer.tokenize, request, admitted.memo)
            prompt = await self._run(request, self.preparer.is_quick(request), work)
            return prompt.tokens

    async def submission_of(self, request: Request, account: Account) -> Submission:
        """Returns what `start` would submit. Its prompt counts against `account`."""
        with self._admitted(request) as admitted:
            [ready] = await self._prepare_all([request], admitted, account)
            return ready.submission

    def check_admission(self, priority: Priority = Priority.ONLINE, tenant: str = "") -> None:
        """Raises what `start` would raise if the queue is full or the gateway drains."""
        if self.draining:
            raise _shutting_down()
        self._queue.check_room(tenant, priority)

    @contextlib.contextmanager
    def noting_refusals(
        self, request_id: str | None = None, tenant: str | None = None
    ) -> Iterator[None]:
        """Counts and logs a request that an error in the block keeps from going further."""
        try:
            yield
        except tuple(_REFUSALS) as error:
            reason = next(name for kind, name in _REFUSALS.items() if isinstance(error, kind))
            for observer in self._observers:
                observer.on_refused(reason, tenant)
            facts = {
                "request_id": request_id if is_request_id(request_id) else None,
                "tenant": None if tenant is None else tenant_label(tenant),
                "reason": reason,
            }
            # Refusals for overload come in floods, which would drown the log.
            level = logging.DEBUG if isinstance(error, OverloadedError) else logging.INFO
            _log.log(level, "Request refused.", extra=facts)
            raise

    def forget(self, order: ForgetOrder) -> ForgottenCounts:
        """Ends the covered owners' requests, and drops what this process keeps of them."""
        preparing = [each for each in self._preparing if order.covers(each.owner)]
        for admitted in preparing:
            admitted.is_forgotten = True
        running = [each for each in self._running if order.covers(each.prepared.owner)]
        for generation in running:
            generation.abandon(_forgotten())
        counts = {"requests_in_flight": len(preparing) + len(running)}
        counts |= self.preparer.memos.forget(order)
        Owner.of.cache_clear()  # It remembers salts.
        counts["advice_prompts"] = self.adviser.forget_owners(order)
        return counts

    async def drain(self, grace_s: float) -> None:
        """Refuses new requests, and fails those that have not finished within `grace_s`."""
        self.draining = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(grace_s):
                while self.num_active:
                    self._one_ended.clear()
                    await self._one_ended.wait()
        self._closed = True
        for generation in list(self._running):
            generation.on_error(_shutting_down())

    @contextlib.contextmanager
    def _admitted(self, request: Request) -> Iterator[_Admitted]:
        """Refuses the request, or counts it as queued while it is being prepared."""
        with self.noting_refusals(request.request_id, request.tenant):
            self.check_admission(request.priority, request.tenant)
        self._queue.add(request.tenant)
        admitted = _Admitted(owner_of(request), self.preparer.memo_for(request), time.monotonic())
        self._preparing.add(admitted)
        try:
            yield admitted
        finally:
            self._queue.remove(request.tenant)
            self._preparing.remove(admitted)
            self._one_ended.set()

    async def _enter_gate(self, request: Request) -> None:
        """Waits while the weights are being changed, since a prompt's hashes depend on them."""
        try:
            while not self.gate.is_open:
                await asyncio.wait_for(self.gate.opened.wait(), request.timeout_s)
        except TimeoutError:
            raise deadline_error() from None
        self.gate.enter()

    async def _run(self, request: Request, is_quick: bool, work: Callable[[], _T]) -> _T:
        """Runs a step of preparing in the tenant's work queue, within the request's deadline."""
        if request.timeout_s is not None and request.timeout_s <= 0:
            raise deadline_error()
        kind: WorkKind = "compile" if may_compile(request) else "tokenize"
        try:
            async with asyncio.timeout(request.timeout_s):
                return await self.work_queues.run(request.tenant, kind, is_quick, work)
        except TimeoutError:
            raise deadline_error() from None

    async def _prepare_all(
        self, requests: Sequence[Request] | Prepared, admitted: _Admitted, account: Account | None
    ) -> list[_Ready]:
        """Prepares and hashes the requests of one call, one at a time."""
        left = threading.Event()
        remaining: Iterator[Prepared]
        if isinstance(requests, Prepared):
            remaining = iter([requests])
            is_quick = len(requests.tokens) <= _QUICK_TOKENS
            requests = [requests.request]
        else:
            remaining = self.preparer.prepare_each(requests, left, admitted.memo)
            is_quick = len(requests) == 1 and self.preparer.is_quick(requests[0])

        def prepare_next() -> _Ready:
            tokenizing_s = time.monotonic()
            prepared = next(remaining)
            submission = self._submission_for(prepared, admitted.memo)
            is_compared = self._may_compare(prepared) and not prepared.keeps_nothing
            head = cut_head(prepared.tokens, submission.root, admitted.memo) if is_compared else b""
            marks = Marks(admitted.arrived_s, tokenizing_s, time.monotonic())
            return _Ready(prepared, submission, marks, head)

        all_ready: list[_Ready] = []
        try:
            for request in requests:
                ready = await self._run(request, is_quick, prepare_next)
                admitted.check()
                if account is not None:
                    account.hold_reply("prompt", prompt_size(ready.prepared))
                all_ready.append(ready)
        finally:
            left.set()  # If the caller has gone, this stops a thread that still compiles for it.
        num_tokens = sum(len(ready.prepared.tokens) for ready in all_ready)
        await self._quotas.admit(requests[0].tenant, num_tokens)
        admitted.check()
        return all_ready

    def _may_compare(self, prepared: Prepared) -> bool:
        """Says whether the earlier prompts of the request's scope are from callers it trusts."""
        return self._has_one_caller or prepared.is_private

    def _submission_for(self, prepared: Prepared, memo: Memo) -> Submission:
        """Hashes the prompt, and returns the request in the form that a worker gets."""
        request = prepared.request
        spec = self._backend.spec
        adapter = self.models.digest_of(request.model)
        hashed = prepared.tokens if self._info.enable_prefix_caching else prepared.tokens[:0]
        spans = [scope_span(request.tenant, prepared.salt, adapter)]
        chain = hash_prompt(_digest_of(spec), hashed, spans, spec.block_size, memo)
        retention_s = None if prepared.keeps_nothing else prepared.params.cache_retention_s
        return Submission(
            key=RequestKey(secrets.randbits(63)),
            request_id=request.request_id,
            prompt=prepared.tokens,
            root=chain.root,
            hashes=chain.hashes,
            sampling=prepared.sampling,
            choices=tuple(Choice(index) for index in range(prepared.n)),
            priority=request.priority,
            priority_value=request.priority_value,
            call_token_ids=prepared.call_ids,
            is_private=prepared.is_private,
            states_seed=prepared.params.seed is not None,
            num_updates=spec.num_updates,
            adapter=adapter,
            keep=Keep(tenant_number(request.tenant), retention_s) if retention_s else None,
            owner=prepared.owner,
            share=self._quotas.share_of(request.tenant),
            keeps_nothing=prepared.keeps_nothing,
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
            on_dequeued=self._queue.remove,
            on_finished=self._on_finished,
        )
        self._queue.add(prepared.request.tenant)
        self._running.add(generation)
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
        if _log.isEnabledFor(logging.INFO):
            _log_end(generation, record, record.model or self._info.name)


def _log_end(generation: Generation, record: RequestRecord, model: str) -> None:
    report = record.report
    facts = {
        "request_id": record.request_id,
        "tenant": tenant_label(record.tenant),
        "model": model,
        "worker": generation.worker,
        "outcome": record.outcome,
        "prompt_tokens": record.num_prompt_tokens,
        "cached_tokens": 0 if report is None else report.num_cached_tokens,
        "generated_tokens": record.num_generated_tokens,
        "cache_report": None if report is None else dataclasses.asdict(report),
        "duration_s": round(record.duration_s, 4),
        **record.marks.log_fields(),
    }
    _log.info("Request ended.", extra=facts)


def _forgotten() -> errors.InvalidRequestError:
    # Clients retry a server's error by themselves, which would put the prompt back in the cache.
    problem = "was ended by an order to forget all of its tenant or its cache_salt."
    return errors.InvalidRequestError("request", problem)


def _shutting_down() -> UnavailableError:
    return UnavailableError("This gateway is shutting down.")
