"""Both ends of the stream between a gateway and its fleet's table of recent prompts."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import grpc
import numpy as np

from warmfleet.advice.adviser import Pending, guarded
from warmfleet.advice.table import PromptTable
from warmfleet.core.errors import UnavailableError
from warmfleet.core.tasks import Tasks
from warmfleet.proto import advice_pb2 as pb
from warmfleet.proto import advice_pb2_grpc as services
from warmfleet.wire.advice import AdviceNote, AnswerNote, CacheAdvice, MissCause, Note, PromptNote
from warmfleet.wire.channels import STREAM_ERRORS, Credentials
from warmfleet.wire.codec import decode, encode, encode_into

WAIT_S = 0.25  # the most that a finished response waits for its advice
MAX_QUEUED_TOKENS = 2**21  # Later notes are dropped.

_GATHER_S = 0.05  # A message costs far more than a note in it.
_SILENCE_S = 15.0
_RETRY_S = 0.25
_RANK_S = 1.0
_NOTE_TOKENS = 256  # what a note counts as, beside its own
_BATCH_TOKENS = 2**18
_QUICK_TOKENS = 2**16  # are packed in about a millisecond

_log = logging.getLogger(__name__)


class AdviceServicer(services.AdviceServiceServicer):
    def __init__(self, table: PromptTable) -> None:
        self._table = table

    async def Add(self, requests: Any, context: Any) -> Any:
        async for request in requests:
            if request.forget:
                self._table.forget()
            response = pb.AddResponse()
            for note in map(_read_note, request.notes):
                if advice := guarded(self._table.add, note):
                    assert isinstance(note, PromptNote)
                    encode_into(response.advice[note.key], advice)
            yield response

    async def Rank(self, request: pb.RankRequest, context: Any) -> pb.RankResponse:
        return pb.RankResponse(
            causes=[encode(pb.RankedCause, cause) for cause in self._table.ranking.causes()]
        )


class StoreChannels(Protocol):
    async def connect(self) -> grpc.aio.Channel: ...

    def drop(self, channel: grpc.aio.Channel) -> None: ...


class AdviceLink:
    """An `Adviser`. Notes go in batches, one at a time, while their requests generate."""

    def __init__(self, store: StoreChannels, credentials: Credentials) -> None:
        self._store = store
        self._metadata = credentials.metadata
        self._queue: deque[tuple[Note, Pending | None]] = deque()
        self._num_queued_tokens = 0
        self._must_forget = False
        self._is_late = False  # Then no response waits, until the store answers in time again.
        self._is_due = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._stream: tuple[grpc.aio.Channel, Any] | None = None
        self._causes: tuple[MissCause, ...] = ()
        self._tasks = Tasks()
        self._is_started = False

    def start(self) -> None:
        """Until this, or the first note, the fleet needs no store."""
        if not self._is_started:
            self._is_started = True
            self._tasks.start(self._send())

    def tell(self, note: Note) -> None:
        self._put(note, None)

    def ask(self, note: PromptNote) -> Pending:
        pending: Pending = asyncio.get_running_loop().create_future()
        if not self._put(note, pending):
            pending.set_result(None)
        return pending

    async def wait(self, pending: Pending) -> None:
        if not self._is_late:
            self._is_due.set()
            await asyncio.wait([pending], timeout=WAIT_S)
            self._is_late |= not pending.done()

    def forget(self) -> None:
        while self._queue:
            _answer(self._take(), pb.AddResponse())
        self._must_forget = True
        self._is_due.set()

    async def causes(self) -> tuple[MissCause, ...]:
        """Of the whole fleet. While the store does not answer, the last that it gave."""
        if self._is_started:
            with contextlib.suppress(TimeoutError, UnavailableError):
                async with asyncio.timeout(_RANK_S):
                    await self._rank(await self._store.connect())
        return self._causes

    async def close(self) -> None:
        self._is_started = True
        await self._tasks.close()

    async def _rank(self, channel: grpc.aio.Channel) -> None:
        rank = services.AdviceServiceStub(channel).Rank
        try:
            reply = await rank(pb.RankRequest(), metadata=self._metadata)
        except grpc.aio.AioRpcError:
            self._store.drop(channel)
            return
        self._causes = tuple(decode(MissCause, each) for each in reply.causes)

    def _put(self, note: Note, pending: Pending | None) -> bool:
        if self._num_queued_tokens >= MAX_QUEUED_TOKENS:
            return False
        self._queue.append((note, pending))
        self._num_queued_tokens += _NOTE_TOKENS + _num_tokens(note)
        if self._timer is None:
            self.start()
            self._timer = asyncio.get_running_loop().call_later(_GATHER_S, self._is_due.set)
        return True

    def _take(self) -> list[tuple[Note, Pending | None]]:
        batch, left = [], max(self._num_queued_tokens - _BATCH_TOKENS, 0)
        while self._num_queued_tokens > left:
            batch.append(self._queue.popleft())
            self._num_queued_tokens -= _NOTE_TOKENS + _num_tokens(batch[-1][0])
        return batch

    async def _send(self) -> None:
        while True:
            await self._is_due.wait()
            batch, forget, self._must_forget = self._take(), self._must_forget, False
            if not self._queue:
                self._is_due.clear()
                if self._timer is not None:
                    self._timer.cancel()
                self._timer = None
            if batch or forget:
                _answer(batch, await self._deliver([note for note, _ in batch], forget))

    async def _deliver(self, notes: Sequence[Note], forget: bool) -> pb.AddResponse:
        def pack() -> pb.AddRequest:
            packed = (guarded(_write_note, note) for note in notes)
            return pb.AddRequest(notes=filter(None, packed), forget=forget)

        is_quick = sum(map(_num_tokens, notes)) <= _QUICK_TOKENS
        request = pack() if is_quick else await asyncio.to_thread(pack)
        began_s = time.monotonic()
        # A stream whose store has been replaced fails only when it is used. The table ignores a
        # prompt that it hears twice.
        for _ in range(2):
            if (response := await self._exchange(request)) is not None:
                is_behind = self._num_queued_tokens > _BATCH_TOKENS
                self._is_late = is_behind or time.monotonic() - began_s > WAIT_S
                return response
        self._is_late = True
        await asyncio.sleep(_RETRY_S)
        return pb.AddResponse()

    async def _exchange(self, request: pb.AddRequest) -> pb.AddResponse | None:
        with contextlib.suppress(TimeoutError, UnavailableError, *STREAM_ERRORS):
            async with asyncio.timeout(_SILENCE_S):
                if self._stream is None:
                    channel = await self._store.connect()
                    add: Callable[..., Any] = services.AdviceServiceStub(channel).Add
                    self._stream = channel, add(metadata=self._metadata)
                await self._stream[1].write(request)
                if isinstance(response := await self._stream[1].read(), pb.AddResponse):
                    return response
        if self._stream is not None:
            _log.warning("The fleet's store does not answer; cache advice waits for it.")
            (channel, stream), self._stream = self._stream, None
            stream.cancel()
            self._store.drop(channel)
        return None


def _answer(batch: Sequence[tuple[Note, Pending | None]], response: pb.AddResponse) -> None:
    for note, pending in batch:
        if pending is not None:
            assert isinstance(note, PromptNote)
            found = response.advice.get(note.key)
            pending.set_result(None if found is None else _read_advice(found))


def _num_tokens(note: Note) -> int:
    return 0 if isinstance(note, AdviceNote) else len(note.tokens)


def _read_advice(message: pb.Advice) -> CacheAdvice:
    return decode(CacheAdvice, message)


def _write_note(note: Note) -> pb.Note:
    if isinstance(note, AdviceNote):
        return pb.Note(advice=encode(pb.Advice, note.advice), is_suspected=note.is_suspected)
    tokens = note.tokens.tobytes()
    if isinstance(note, AnswerNote):
        return pb.Note(key=note.key, tokens=tokens, start=note.start)
    parts = note.outline()
    return pb.Note(
        key=note.key, root=note.root, tokens=tokens, parts=parts, num_known=note.num_known
    )


def _read_note(message: pb.Note) -> Note:
    if message.HasField("advice"):
        return AdviceNote(_read_advice(message.advice), message.is_suspected)
    tokens = np.frombuffer(message.tokens, np.int32)
    if not message.root:
        return AnswerNote(message.key, message.start, tokens)
    return PromptNote(message.key, message.root, tokens, lambda: message.parts, message.num_known)
