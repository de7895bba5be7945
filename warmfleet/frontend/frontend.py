"""Admits requests, prepares them off the event loop when they are large, and submits them."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from warmfleet.cache.hashing import chain_root, hash_blocks
from warmfleet.checkpoint import Checkpoint
from warmfleet.core.arrays import Tokens
from warmfleet.core.errors import InvalidRequestError, OverloadedError, UnavailableError
from warmfleet.core.options import GatewayOptions, PromptOptions
from warmfleet.frontend.generation import Generation, deadline_error
from warmfleet.frontend.observer import Observer, Refusal, RequestRecord
from warmfleet.frontend.prepare import REQUEST_ID, Preparer
from warmfleet.frontend.request import Prepared, Request
from warmfleet.frontend.results import ModelInfo, RequestOutput
from warmfleet.frontend.turns import Turns
from warmfleet.messages.backend import Backend
from warmfleet.messages.generation import Choice, Priority, RequestKey, Submission

_log = logging.getLogger(__name__)
_T = TypeVar("_T")

_PREPARING_THREADS = 4
_QUICK_TOKENS = 16384  # are hashed in about a millisecond


class Frontend:
    """Build it anywhere; call its methods on the backend's event loop.

    With `GatewayOptions` it refuses what would pass `max_queued_requests`. Without, the caller
    bounds what it starts.
    """

    def __init__(
        self,
        backend: Backend,
        checkpoint: Checkpoint,
        options: PromptOptions | None = None,
        observers: Sequence[Observer] = (),
    ) -> None:
        spec = backend.spec
        self.preparer = Preparer(checkpoint, options, spec.max_model_len)
        self.info = ModelInfo(
            name=self.preparer.model_name,
            max_model_len=spec.max_model_len,
            vocab_size=self.preparer.vocab_size,
            block_size=spec.block_size,
            enable_prefix_caching=backend.enable_prefix_caching,
            has_chat_template=self.preparer.template.source is not None,
            eos_token_ids=self.preparer.eos_token_ids,
            fingerprint=spec.model_fingerprint,
        )
        self.draining = False
        self.num_queued = 0  # requests that have no token yet
        self._backend = backend
        self._spec_digest = spec.digest()
        self._observers = tuple(observers)
        self._max_queued = (
            options.max_queued_requests if isinstance(options, GatewayOptions) else None
        )
        self._threads = ThreadPoolExecutor(_PREPARING_THREADS, "warmfleet-prepare")
        self._turns = Turns()
        self._num_preparing = 0
        self._running: set[Generation] = set()
        self._idle = asyncio.Event()
        self._closed = False

    @property
    def num_active(self) -> int:
        return self._num_preparing + len(self._running)

    async def generate(self, request: Request | Prepared) -> RequestOutput:
        with await self.start(request) as generation:
            return await generation.result()

    async def start(self, request: Request | Prepared) -> Generation:
        """Submits the request. A small one gets to the backend without leaving this task."""
        arrived_s = time.monotonic()
        plain = request.request if isinstance(request, Prepared) else request
        with self._admitted(plain):
            if isinstance(request, Prepared):
                is_quick = len(request.tokens) <= _QUICK_TOKENS
            else:
                is_quick = self.preparer.is_quick(request)
            prepared, submission = await self._run(plain, is_quick, lambda: self._build(request))
            if self._closed:
                raise _shutting_down()
            generation = Generation(
                prepared,
                submission,
                self._backend,
                tokenizer=self.preparer.tokenizer,
                observers=self._observers,
                turns=self._turns,
                arrived_s=arrived_s,
                on_dequeued=self._on_dequeued,
                on_finished=self._on_finished,
            )
            self.num_queued += 1
            self._running.add(generation)
            return generation

    async def tokenize(self, request: Request) -> Tokens:
        with self._admitted(request):
            is_quick = self.preparer.is_quick(request)
            tokens, _ = await self._run(request, is_quick, lambda: self.preparer.tokenize(request))
            return tokens

    def check_admission(self, priority: Priority = Priority.ONLINE) -> None:
        """Raises what `start` would for a full queue or a drain, and counts the refusal."""
        if self.draining:
            self.note_refusal("draining")
            raise _shutting_down()
        if self._max_queued is None:
            return
        # Batch work gets half of the queue, so that it cannot shut online requests out.
        limit = self._max_queued if priority is Priority.ONLINE else (self._max_queued + 1) // 2
        if self.num_queued >= limit:
            self.note_refusal("overloaded")
            raise OverloadedError(f"The queue is full: {limit} requests are waiting already.")

    def note_refusal(self, reason: Refusal, request_id: str | None = None) -> None:
        """Counts and logs a request that goes no further."""
        for observer in self._observers:
            observer.on_refused(reason)
        level = logging.DEBUG if reason == "overloaded" else logging.INFO  # They come in floods.
        _log.log(level, "Request refused.", extra={"request_id": request_id, "reason": reason})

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
        self._threads.shutdown(wait=False)

    @contextlib.contextmanager
    def _admitted(self, request: Request) -> Iterator[None]:
        self.check_admission(request.priority)
        self.num_queued += 1
        self._num_preparing += 1
        try:
            yield
        except InvalidRequestError:
            is_safe = isinstance(request.request_id, str) and REQUEST_ID.fullmatch(
                request.request_id
            )
            self.note_refusal("invalid", request.request_id if is_safe else None)
            raise
        finally:
            self.num_queued -= 1
            self._num_preparing -= 1
            self._idle.set()

    async def _run(self, request: Request, is_quick: bool, work: Callable[[], _T]) -> _T:
        if request.timeout_s is not None and request.timeout_s <= 0:
            raise deadline_error()
        if is_quick:
            return work()
        try:
            async with asyncio.timeout(request.timeout_s):
                return await asyncio.get_running_loop().run_in_executor(self._threads, work)
        except TimeoutError:
            raise deadline_error() from None

    def _build(self, request: Request | Prepared) -> tuple[Prepared, Submission]:
        prepared = request if isinstance(request, Prepared) else self.preparer.prepare(request)
        root = chain_root(self._spec_digest, prepared.request.tenant, prepared.salt)
        hashed = prepared.tokens if self.info.enable_prefix_caching else prepared.tokens[:0]
        return prepared, Submission(
            key=RequestKey(secrets.randbits(63)),
            request_id=prepared.request.request_id,
            prompt=prepared.tokens,
            root=root,
            hashes=hash_blocks(root, hashed, self.info.block_size),
            sampling=prepared.sampling,
            choices=tuple(Choice(index) for index in range(prepared.n)),
            priority=prepared.request.priority,
        )

    def _on_dequeued(self) -> None:
        self.num_queued -= 1

    def _on_finished(self, generation: Generation, record: RequestRecord) -> None:
        self._running.discard(generation)
        self._idle.set()
        for observer in self._observers:
            if record.outcome == "refused":
                is_full = isinstance(generation.error, OverloadedError)
                observer.on_refused("overloaded" if is_full else "invalid")
            observer.on_finished(record)
        facts = {
            "request_id": record.request_id,
            "outcome": record.outcome,
            "prompt_tokens": record.num_prompt_tokens,
            "cached_tokens": record.report.num_cached_tokens if record.report else 0,
            "generated_tokens": record.num_generated_tokens,
            "duration_s": round(record.duration_s, 4),
        }
        _log.info("Request ended.", extra=facts)


def _shutting_down() -> UnavailableError:
    return UnavailableError("This gateway is shutting down.")
