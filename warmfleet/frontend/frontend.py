"""Admits requests, prepares them off the event loop when they are large, and submits them."""

import asyncio
import contextlib
import dataclasses
import functools
import hashlib
import json
import logging
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import TypeVar

from warmfleet.advice.adviser import Adviser, LocalAdviser
from warmfleet.api.limits import MAX_RETENTION_S
from warmfleet.api.request import Request, tenant_label
from warmfleet.api.results import ModelInfo, RequestOutput
from warmfleet.cache.hashing import chain_root, hash_blocks
from warmfleet.core import errors
from warmfleet.core.arrays import Tokens
from warmfleet.core.errors import OverloadedError, UnavailableError, WarmfleetError
from warmfleet.core.gate import Gate
from warmfleet.core.options import GatewayOptions, PromptOptions
from warmfleet.core.spec import FleetSpec
from warmfleet.frontend.advising import Advising, prompt_note
from warmfleet.frontend.budget import Account, Budget, prompt_size
from warmfleet.frontend.fairness import Lane, Lanes, Turns
from warmfleet.frontend.generation import Generation, deadline_error
from warmfleet.frontend.observer import Observer, Refusal, RequestRecord
from warmfleet.frontend.prepare import Preparer, is_request_id, may_compile
from warmfleet.frontend.prepared import Prepared
from warmfleet.frontend.served_models import ServedModels
from warmfleet.models import Checkpoint
from warmfleet.wire.backend import Backend
from warmfleet.wire.generation import Choice, Keep, Priority, RequestKey, Submission, tenant_number

# Names what shapes a model's answers beside all that its fingerprint covers.


def settings_digest(preparer: Preparer, checkpoint: Checkpoint, options: PromptOptions) -> str:
    """Returns a digest of the chat template and the generation config that are in force.

    Batch jobs store it, so it must stay the same for the same settings in every release.
    """
    generation = checkpoint.generation_settings(
        options.generation_config, options.override_generation_config
    )
    settings = asdict(generation) | {
        "eos_token_ids": sorted(preparer.eos_token_ids),
        "chat_templates": preparer.template.sources,
        "chat_template_kwargs": options.default_chat_template_kwargs,
        "special_tokens": dict(preparer.template.special_tokens),
        # The fingerprint of a Llama-like model does not say which of its layers have a window.
        "windows": [each.window for each in checkpoint.config.attentions.values()],
    }
    # Leaving out what is not set lets a later release add a setting, and keep these digests.
    in_force = {name: value for name, value in settings.items() if value}
    return hashlib.sha256(json.dumps(in_force, sort_keys=True).encode()).hexdigest()[:32]


# Admits requests, prepares them off the event loop when they are large, and submits them.

_log = logging.getLogger(__name__)
_T = TypeVar("_T")

_digest_of = functools.lru_cache(4)(FleetSpec.digest)

_QUICK_TOKENS = 16384  # are hashed in about a millisecond
_MAX_QUEUED_PROMPTS = 64  # of one call
_REFUSALS: dict[type[WarmfleetError], Refusal] = {  # subclasses first
    errors.TooLargeError: "too_large",
    errors.InvalidRequestError: "invalid",
    errors.AuthenticationError: "unauthenticated",
    OverloadedError: "overloaded",
    UnavailableError: "draining",
}


class Frontend:
    """Build it anywhere; call its methods on the backend's event loop.

    With `GatewayOptions` it refuses what would pass `max_queued_requests`, and with an account from
    `budget` it bounds a reply. Without them, that is the caller's business. With no `adviser`
    it has a table of prompts of its own.
    """

    def __init__(
        self,
        backend: Backend,
        checkpoint: Checkpoint,
        options: PromptOptions | None = None,
        observers: Sequence[Observer] = (),
        adviser: Adviser | None = None,
        gate: Gate | None = None,
    ) -> None:
        spec = backend.spec
        self.preparer = Preparer(checkpoint, options, spec.max_model_len)
        self._info = ModelInfo(
            name=self.preparer.model_name,
            max_model_len=spec.max_model_len,
            vocab_size=self.preparer.vocab_size,
            block_size=spec.block_size,
            enable_prefix_caching=backend.enable_prefix_caching,
            has_chat_template=self.preparer.template.source is not None,
            eos_token_ids=self.preparer.eos_token_ids,
            fingerprint=spec.model_fingerprint,
            settings_digest=settings_digest(self.preparer, checkpoint, options or PromptOptions()),
        )
        names = [self.preparer.model_name, *(options.served_names if options else ())]
        self.models = ServedModels(names, backend.adapters)
        self._listed: object = None  # the adapters that `_info` has
        self.adviser = adviser or LocalAdviser()
        # An `LLM` or a batch job has one caller, so every prompt in its own table is that caller's.
        self._has_one_caller = adviser is None and not isinstance(options, GatewayOptions)
        self.gate = gate or Gate()
        self.budget = Budget()
        self.lanes = Lanes()
        self.draining = False
        self.num_queued = 0  # requests that have no token yet
        self._backend = backend
        self._observers = tuple(observers)
        self._max_queued = (
            options.max_queued_requests if isinstance(options, GatewayOptions) else None
        )
        self._turns = Turns()
        self._num_preparing = 0
        self._running: set[Generation] = set()
        self._idle = asyncio.Event()
        self._closed = False

    @property
    def info(self) -> ModelInfo:
        spec = self._backend.spec
        if self._info.weights_version != spec.weights_version:
            self._info = dataclasses.replace(
                self._info,
                fingerprint=spec.model_fingerprint,
                sampled_fingerprint=spec.sampled_fingerprint,
                weights_version=spec.weights_version,
            )
        if self._listed is not (listed := self.models.adapters):
            self._listed = listed
            self._info = dataclasses.replace(self._info, adapters=tuple(listed.values()))
        return self._info

    @property
    def num_active(self) -> int:
        return self._num_preparing + len(self._running)

    async def generate(
        self, request: Request | Prepared, account: Account | None = None
    ) -> RequestOutput:
        with await self.start(request, account) as generation:
            return await generation.result()

    async def start(
        self, request: Request | Prepared, account: Account | None = None
    ) -> Generation:
        """Submits the request. A small one gets to the backend without leaving this task."""
        [generation] = await self.start_all(
            request if isinstance(request, Prepared) else [request], account
        )
        return generation

    async def start_all(
        self, requests: Sequence[Request] | Prepared, account: Account | None = None
    ) -> list[Generation]:
        """One call's requests, which differ only in their prompts. All are checked first."""
        arrived_s = time.monotonic()
        first = requests.request if isinstance(requests, Prepared) else requests[0]
        generations: list[Generation] = []
        queued: deque[Generation] = deque()
        with (
            self._admitted(first),
            contextlib.ExitStack() as inside,
            contextlib.ExitStack() as unless_all_start,
        ):
            await self._enter_gate(first)
            inside.callback(self.gate.leave)
            with self.noting_refusals(first.request_id, first.tenant):
                built = await self._build_all(requests, account)
            for prepared, submission in built:
                # A long list goes in a part at a time, which leaves the queue to others too.
                while queued and (len(queued) >= _MAX_QUEUED_PROMPTS or self._is_half_full()):
                    await queued.popleft().started()
                queued.append(self._submit(prepared, submission, account, arrived_s))
                generations.append(unless_all_start.enter_context(queued[-1]))
            unless_all_start.pop_all()
        return generations

    async def tokenize(self, request: Request) -> Tokens:
        with self._admitted(request), self.noting_refusals(request.request_id, request.tenant):
            is_quick = self.preparer.is_quick(request)
            prompt = await self._run(request, is_quick, lambda: self.preparer.tokenize(request))
            return prompt.tokens

    async def submission_of(self, request: Request, account: Account) -> Submission:
        """What `start` would submit. Its prompt counts against `account`."""
        with self._admitted(request):
            return (await self._build_all([request], account))[0][1]

    def check_admission(self, priority: Priority = Priority.ONLINE) -> None:
        """Raises what `start` would for a full queue or a drain."""
        if self.draining:
            raise _shutting_down()
        if self._max_queued is None:
            return
        # Batch work gets half of the queue, so that it cannot shut online requests out.
        limit = self._max_queued if priority is Priority.ONLINE else (self._max_queued + 1) // 2
        if self.num_queued >= limit:
            raise OverloadedError(f"The queue is full: {limit} requests are waiting already.")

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
                observer.on_refused(reason)
            facts = {
                "request_id": request_id if is_request_id(request_id) else None,
                "tenant": tenant and tenant_label(tenant),
                "reason": reason,
            }
            level = logging.DEBUG if reason == "overloaded" else logging.INFO  # It comes in floods.
            _log.log(level, "Request refused.", extra=facts)
            raise

    async def drain(self, grace_s: float) -> None:
        """Refuses new requests, and fails those that have not finished within `grace_s`."""
        self.draining = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(grace_s):
                while self.num_active:
                    self._idle.clear()
                    await self._idle.wait()
        self._closed = True
        for generation in list(self._running):
            generation.on_error(_shutting_down())

    @contextlib.contextmanager
    def _admitted(self, request: Request) -> Iterator[None]:
        with self.noting_refusals(request.request_id, request.tenant):
            self.check_admission(request.priority)
        self.num_queued += 1
        self._num_preparing += 1
        try:
            yield
        finally:
            self.num_queued -= 1
            self._num_preparing -= 1
            self._idle.set()

    async def _enter_gate(self, request: Request) -> None:
        try:
            while not self.gate.is_open:
                await asyncio.wait_for(self.gate.opened.wait(), request.timeout_s)
        except TimeoutError:
            raise deadline_error() from None
        self.gate.enter()

    def _is_half_full(self) -> bool:
        return self._max_queued is not None and 2 * self.num_queued >= self._max_queued

    async def _run(self, request: Request, is_quick: bool, work: Callable[[], _T]) -> _T:
        if request.timeout_s is not None and request.timeout_s <= 0:
            raise deadline_error()
        lane: Lane = "compile" if may_compile(request) else "tokenize"
        try:
            async with asyncio.timeout(request.timeout_s):
                return await self.lanes.run(request.tenant, lane, is_quick, work)
        except TimeoutError:
            raise deadline_error() from None

    async def _build_all(
        self, requests: Sequence[Request] | Prepared, account: Account | None
    ) -> list[tuple[Prepared, Submission]]:
        left = threading.Event()
        if isinstance(requests, Prepared):
            each: Iterator[Prepared] = iter([requests])
            is_quick, requests = len(requests.tokens) <= _QUICK_TOKENS, [requests.request]
        else:
            each = self.preparer.prepare_each(requests, left)
            is_quick = len(requests) == 1 and self.preparer.is_quick(requests[0])
        built: list[tuple[Prepared, Submission]] = []
        try:
            for request in requests:
                built.append(await self._run(request, is_quick, lambda: self._build(next(each))))
                if account is not None:
                    account.hold_reply("prompt", prompt_size(built[-1][0]))
        finally:
            left.set()
        return built

    def _build(self, prepared: Prepared) -> tuple[Prepared, Submission]:
        spec, adapter = self._backend.spec, self.models.digest_of(prepared.request.model)
        root = chain_root(_digest_of(spec), prepared.request.tenant, prepared.salt, adapter)
        hashed = prepared.tokens if self._info.enable_prefix_caching else prepared.tokens[:0]
        seconds = min(int(prepared.request.params.cache_retention_s or 0), MAX_RETENTION_S)
        return prepared, Submission(
            key=RequestKey(secrets.randbits(63)),
            request_id=prepared.request.request_id,
            prompt=prepared.tokens,
            root=root,
            hashes=hash_blocks(root, hashed, spec.block_size),
            sampling=prepared.sampling,
            choices=tuple(Choice(index) for index in range(prepared.n)),
            priority=prepared.request.priority,
            priority_value=prepared.request.priority_value,
            call_token_ids=prepared.call_ids,
            is_private=prepared.is_private,
            states_seed=prepared.states_seed,
            num_updates=spec.num_updates,
            adapter=adapter,
            keep=Keep(tenant_number(prepared.request.tenant), seconds) if seconds else None,
        )

    def _submit(
        self, prepared: Prepared, submission: Submission, account: Account | None, arrived_s: float
    ) -> Generation:
        if self._closed:
            raise _shutting_down()
        note = prompt_note(submission.key, submission.root, prepared, 0)
        advising = Advising(
            self.adviser,
            note,
            prepared,
            self.preparer.tokenizer,
            self._info.block_size,
            may_compare=prepared.is_private or self._has_one_caller,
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
            arrived_s=arrived_s,
            on_dequeued=self._on_dequeued,
            on_finished=self._on_finished,
        )
        self.num_queued += 1
        self._running.add(generation)
        self.gate.enter()
        return generation

    def _on_dequeued(self) -> None:
        self.num_queued -= 1

    def _on_finished(self, generation: Generation, record: RequestRecord) -> None:
        self._running.discard(generation)
        self.gate.leave()
        self._idle.set()
        for observer in self._observers:
            if record.outcome == "refused":
                is_full = isinstance(generation.error, OverloadedError)
                observer.on_refused("overloaded" if is_full else "invalid")
            observer.on_finished(record)
        facts = {
            "request_id": record.request_id,
            "tenant": tenant_label(generation.prepared.request.tenant),
            "worker": generation.worker,
            "outcome": record.outcome,
            "prompt_tokens": record.num_prompt_tokens,
            "cached_tokens": record.report.num_cached_tokens if record.report else 0,
            "generated_tokens": record.num_generated_tokens,
            "cache_report": record.report and dataclasses.asdict(record.report),
            "duration_s": round(record.duration_s, 4),
        }
        _log.info("Request ended.", extra=facts)


def _shutting_down() -> UnavailableError:
    return UnavailableError("This gateway is shutting down.")
