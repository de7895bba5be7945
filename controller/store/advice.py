"""Both ends of the stream between a gateway and its fleet's table of recent prompts."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import grpc
import numpy as np

from warmfleet.advice.adviser import Pending
from warmfleet.advice.table import PromptTable, guarded
from warmfleet.core.errors import UnavailableError
from warmfleet.core.ownership import ForgetOrder, Owner
from warmfleet.core.tasks import Tasks
from warmfleet.proto import advice_pb2 as pb
from warmfleet.proto import advice_pb2_grpc as services
from warmfleet.wire.advice import AdviceNote, AnswerNote, CacheAdvice, MissCause, Note, PromptNote
from warmfleet.wire.channels import STREAM_ERRORS, Credentials
from warmfleet.wire.codec import decode, encode, encode_into

WAIT_S = 0.25  # the most that a finished response waits for its advice
MAX_QUEUED_TOKENS = 2**21  # Later notes are dropped.

_GATHER_S = 0.05  # A message costs far more than a note in it.
_SILENCE_S = 15.0  # after which a stream is given up
_RETRY_S = 0.25
_RANK_S = 1.0  # the longest that a status waits for the causes of misses
_NOTE_TOKENS = 256  # what a note counts as, beside its own
_BATCH_TOKENS = 2**18  # in one message
_QUICK_TOKENS = 2**16  # Packing more would hold the event loop for over a millisecond.

_log = logging.getLogger(__name__)


class _QueuedNote(NamedTuple):
    """Holds a note that has not been sent yet."""

    note: Note
    pending: Pending | None  # set if somebody wants its advice


class _AddStream(NamedTuple):
    """Holds an open `Add` call."""

    channel: grpc.aio.Channel
    call: Any


class AdviceServicer(services.AdviceServiceServicer):
    """Serves the fleet's table of recent prompts, in the store's process."""

    def __init__(self, table: PromptTable) -> None:
        self._table = table

    async def Add(self, requests: Any, context: Any) -> Any:
        """Adds each batch of a gateway's notes, and answers it with the advice for its prompts."""
        async for request in requests:
            if request.forget:
                self._table.forget()
            for order in request.orders:
                self._table.forget_owners(decode(ForgetOrder, order))
            response = pb.AddResponse()
            notes = [_read_note(message) for message in request.notes]
            for note, advice in zip(notes, self._table.add_each(notes), strict=True):
                if advice is not None:
                    assert isinstance(note, PromptNote)
                    encode_into(response.advice[note.key], advice)
            yield response

    async def Rank(self, request: pb.RankRequest, context: Any) -> pb.RankResponse:
        """Returns the causes of misses, the costliest first."""
        return pb.RankResponse(
            causes=[encode(pb.RankedCause, cause) for cause in self._table.ranking.causes()]
        )


class StoreChannels(Protocol):
    """Gives the channel to the store. See `StoreLink`."""

    async def connect(self) -> grpc.aio.Channel: ...

    def drop(self, channel: grpc.aio.Channel) -> None: ...


class AdviceLink:
    """Is a gateway's `Adviser`. It sends notes in batches, while their requests generate.

    Advice must never slow a request down. So one batch is on its way at a time, notes are dropped
    when too many wait, and no response waits for a store that has been late.
    """

    def __init__(self, store: StoreChannels, credentials: Credentials) -> None:
        self._store = store
        self._metadata = credentials.metadata
        self._queue: deque[_QueuedNote] = deque()
        self._num_queued_tokens = 0
        self._must_forget = False
        self._sending: Sequence[_QueuedNote] = ()  # the batch that is on its way
        self._late_orders: set[ForgetOrder] = set()  # which cover notes of that batch
        self._is_late = False  # Then no response waits, until the store answers in time again.
        self._is_due = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._stream: _AddStream | None = None
        self._causes: tuple[MissCause, ...] = ()
        self._tasks = Tasks()
        self._is_started = False

    def start(self) -> None:
        """Begins to send. Until this, or the first note, the fleet needs no store."""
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
            if not pending.done():
                self._is_late = True

    def forget(self) -> None:
        while self._queue:
            _answer(self._take(), pb.AddResponse())
        self._must_forget = True
        self._is_due.set()

    def forget_owners(self, order: ForgetOrder) -> int:
        """Drops the queued notes that `order` covers. The store hears the order by itself."""
        covered = [each for each in self._queue if order.covers(each.note.owner)]
        self._queue = deque(each for each in self._queue if not order.covers(each.note.owner))
        self._num_queued_tokens -= sum(_NOTE_TOKENS + _num_tokens(each.note) for each in covered)
        _answer(covered, pb.AddResponse())
        # A batch that has left may reach the store after the order, so the order follows it.
        if any(order.covers(each.note.owner) for each in self._sending):
            self._late_orders.add(order)
            self._is_due.set()
        return sum(isinstance(each.note, PromptNote) for each in covered)

    async def causes(self) -> tuple[MissCause, ...]:
        """Returns the whole fleet's causes of misses, or the last known if the store is silent."""
        if self._is_started:
            with contextlib.suppress(TimeoutError, UnavailableError):
                async with asyncio.timeout(_RANK_S):
                    await self._rank(await self._store.connect())
        return self._causes

    async def close(self) -> None:
        """Stops sending. Notes that are still queued are lost."""
        self._is_started = True  # so that a later note does not start it again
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
        """Queues a note, and says whether there was room for it."""
        if self._num_queued_tokens >= MAX_QUEUED_TOKENS:
            return False
        self._queue.append(_QueuedNote(note, pending))
        self._num_queued_tokens += _NOTE_TOKENS + _num_tokens(note)
        if self._timer is None:
            self.start()
            self._timer = asyncio.get_running_loop().call_later(_GATHER_S, self._is_due.set)
        return True

    def _take(self) -> list[_QueuedNote]:
        """Takes one message's worth of notes from the queue."""
        batch = []
        num_left = max(self._num_queued_tokens - _BATCH_TOKENS, 0)
        while self._num_queued_tokens > num_left:
            queued = self._queue.popleft()
            batch.append(queued)
            self._num_queued_tokens -= _NOTE_TOKENS + _num_tokens(queued.note)
        return batch

    async def _send(self) -> None:
        """Sends the queued notes whenever they are due."""
        while True:
            await self._is_due.wait()
            batch = self._take()
            forget = self._must_forget
            self._must_forget = False
            if not self._queue:
                self._is_due.clear()
                if self._timer is not None:
                    self._timer.cancel()
                self._timer = None
            orders = self._late_orders
            self._late_orders = set()
            if batch or forget or orders:
                self._sending = batch
                response = await self._deliver([queued.note for queued in batch], forget, orders)
                self._sending = ()
                _answer(batch, response)

    async def _deliver(
        self, notes: Sequence[Note], forget: bool, orders: set[ForgetOrder]
    ) -> pb.AddResponse:
        """Returns the store's answer to a batch, or an empty one if the store gives none."""

        def pack() -> pb.AddRequest:
            packed = (guarded(_write_note, note) for note in notes)
            encoded = [encode(pb.ForgetOrder, order) for order in orders]
            return pb.AddRequest(notes=filter(None, packed), forget=forget, orders=encoded)

        is_quick = sum(map(_num_tokens, notes)) <= _QUICK_TOKENS
        request = pack() if is_quick else await asyncio.to_thread(pack)
        began_s = time.monotonic()
        # A stream whose store has been replaced fails only when it is used. The table ignores a
        # prompt that it hears twice.
        for _ in range(2):
            response = await self._exchange(request)
            if response is not None:
                is_behind = self._num_queued_tokens > _BATCH_TOKENS
                self._is_late = is_behind or time.monotonic() - began_s > WAIT_S
                return response
        self._is_late = True
        await asyncio.sleep(_RETRY_S)
        return pb.AddResponse()

    async def _exchange(self, request: pb.AddRequest) -> pb.AddResponse | None:
        """Sends one message and reads its answer. If that fails, it drops the stream."""
        with contextlib.suppress(TimeoutError, UnavailableError, *STREAM_ERRORS):
            async with asyncio.timeout(_SILENCE_S):
                if self._stream is None:
                    channel = await self._store.connect()
                    add: Callable[..., Any] = services.AdviceServiceStub(channel).Add
                    self._stream = _AddStream(channel, add(metadata=self._metadata))
                await self._stream.call.write(request)
                response = await self._stream.call.read()
                if isinstance(response, pb.AddResponse):  # Else the stream has ended.
                    return response
        if self._stream is not None:
            _log.warning("The fleet's store does not answer; cache advice waits for it.")
            self._stream.call.cancel()
            self._store.drop(self._stream.channel)
            self._stream = None
        return None


def _answer(batch: Sequence[_QueuedNote], response: pb.AddResponse) -> None:
    """Gives each note of a batch that asked for advice its advice, or None."""
    for note, pending in batch:
        if pending is not None:
            assert isinstance(note, PromptNote)
            found = response.advice.get(note.key)
            pending.set_result(None if found is None else decode(CacheAdvice, found))


def _num_tokens(note: Note) -> int:
    if isinstance(note, PromptNote):
        return note.num_tokens
    return len(note.tokens) if isinstance(note, AnswerNote) else 0


def _write_note(note: Note) -> pb.Note:
    message = pb.Note(tenant=note.owner.tenant, salt=note.owner.salt)
    if isinstance(note, AdviceNote):
        encode_into(message.advice, note.advice)
        message.is_suspected = note.is_suspected
        message.tenant_label = note.tenant
        return message
    message.key = note.key
    message.tokens = note.tokens.tobytes()
    message.start = note.start
    if isinstance(note, AnswerNote):
        return message
    message.tenant_label = note.tenant
    message.root = note.root
    message.head = note.head
    message.parts = note.outline()
    message.num_known = note.num_known
    return message


def _read_note(message: pb.Note) -> Note:
    owner = Owner(message.tenant, message.salt)
    if message.HasField("advice"):
        advice = decode(CacheAdvice, message.advice)
        return AdviceNote(advice, message.is_suspected, owner, message.tenant_label)
    tokens = np.frombuffer(message.tokens, np.int32)
    if not message.root:  # Only a prompt has one.
        return AnswerNote(message.key, message.start, tokens, owner)
    return PromptNote(
        key=message.key,
        root=message.root,
        tokens=tokens,
        outline=lambda: message.parts,
        num_known=message.num_known,
        owner=owner,
        tenant=message.tenant_label,
        head=message.head,
        start=message.start,
    )
