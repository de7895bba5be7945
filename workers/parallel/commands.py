"""How rank 0 has every rank of its worker do something.

A command is a method and its arguments. Each rank calls the method on an object of its own:

    counts = await commands.run_on_all(rank.load_from_disk, source, hashes, block_ids)

runs `load_from_disk` on rank 0's `rank` and on the object that each other rank gave to `serve`, and
returns their results in rank order. So a new command is a new method, and nothing else.

Commands run beside the steps and beside each other. The exception is the model's own work, which
must run in order on the thread that owns the device. That is *posted*, and has no reply to wait
for, since the ranks meet in the step's collectives.
"""

import asyncio
import contextlib
import itertools
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NamedTuple, Self, TypeVar, TypeVarTuple

from warmfleet.core.errors import WarmfleetError
from warmfleet.core.tasks import Tasks
from warmfleet.workers.parallel.encoding import decode_message, encode_message
from warmfleet.workers.parallel.links import LENGTH_BYTES, Links, RankLostError, frame

_GOODBYE = b""

_T = TypeVar("_T")
_Arguments = TypeVarTuple("_Arguments")
_log = logging.getLogger(__name__)


class RankCommandError(WarmfleetError):
    """A command failed on another rank, for a reason that is not one of warmfleet's own errors."""


class _RankCommand(NamedTuple):
    """Asks a rank to call a method."""

    method: str
    arguments: tuple[Any, ...]
    number: int = 0  # which its reply repeats

    def call_on(self, target: object) -> Any:
        """Calls the method on this rank's target."""
        return getattr(target, self.method)(*self.arguments)


class _RankReply(NamedTuple):
    """Tells rank 0 how a command ended."""

    number: int
    result: Any = None
    error: WarmfleetError | None = None


class RankCommands:
    """Sends commands on rank 0, and carries them out on the other ranks.

    A command has no deadline, since a late rank might still write a block that has been handed out
    again. A rank that hangs gets its whole worker replaced.
    """

    def __init__(self, links: Links) -> None:
        self.rank = links.rank
        self.num_ranks = links.size
        self._links = links
        self._connections: list[_BackgroundLink] = []
        self._numbers = itertools.count(1)
        self._tasks = Tasks()

    # In order, on the thread that runs the model.

    def post(self, method: Callable[[Any, *_Arguments], None], *arguments: *_Arguments) -> None:
        """Has each other rank call this method of its target, after all that was posted before."""
        self._links.send(encode_message(_RankCommand(method.__name__, arguments)))

    def run_posted(self, target: object) -> None:
        """Runs on `target` what rank 0 posts, until it calls `dismiss`."""
        while True:
            message = self._links.receive()
            if message == _GOODBYE:
                return
            decode_message(message).call_on(target)

    def dismiss(self) -> None:
        """Ends the group in good order, so that `run_posted` returns on the other ranks."""
        self._links.close(_GOODBYE)

    # Beside the steps, on an event loop.

    async def serve(self, target: object) -> None:
        """Starts to carry out rank 0's commands on `target`, or on rank 0 to read their replies."""
        for link in self._links.background_links:
            connection = await _BackgroundLink.open(link)
            self._connections.append(connection)
            if self.rank:
                self._tasks.start(self._obey(connection, target))
            else:
                self._tasks.start(connection.read_replies())

    async def run_on_all(
        self, method: Callable[[*_Arguments], Awaitable[_T]], *arguments: *_Arguments
    ) -> list[_T]:
        """Runs a method of rank 0's target on every rank, and returns the results in rank order.

        If any rank fails it raises the lowest one's error, but only once all have ended, so that
        none is still writing blocks. Every rank begins its commands in the order of these calls.
        """
        assert len(self._connections) == self.num_ranks - 1, "Rank 0 must call `serve` first."
        command = _RankCommand(method.__name__, arguments, next(self._numbers))
        replies: list[asyncio.Future[_T]] = []
        if self._connections:
            message = encode_message(command)
            replies = [each.ask(command.number, message) for each in self._connections]
        outcomes = await asyncio.gather(method(*arguments), *replies, return_exceptions=True)
        results = []
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
            results.append(outcome)
        return results

    async def close(self) -> None:
        """Undoes `serve`."""
        await self._tasks.close()
        for connection in self._connections:
            connection.close()

    async def _obey(self, connection: "_BackgroundLink", target: object) -> None:
        """Starts each command as a task of its own, so that a slow one holds up no other."""
        async for command in connection.messages():
            self._tasks.start(self._carry_out(command, target, connection))

    async def _carry_out(
        self, command: _RankCommand, target: object, connection: "_BackgroundLink"
    ) -> None:
        """Runs one command, and replies whatever its outcome, since rank 0 waits without limit."""
        try:
            result = await command.call_on(target)
            message = encode_message(_RankReply(command.number, result))
        except WarmfleetError as error:
            message = encode_message(_RankReply(command.number, error=error))
        except Exception as error:
            _log.exception("A command of rank 0 failed.", extra={"command": command.method})
            failure = RankCommandError(f"{command.method} failed on rank {self.rank}: {error!r}")
            message = encode_message(_RankReply(command.number, error=failure))
        connection.send(message)


class _BackgroundLink:
    """Carries commands and replies between the event loops of rank 0 and of one other rank.

    It buffers without waiting. The scheduler bounds that, by the copies that it has under way.
    """

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._unanswered: dict[int, asyncio.Future[Any]] = {}  # by the command's number

    @classmethod
    async def open(cls, link: socket.socket) -> Self:
        """Attaches a link's socket to the running event loop."""
        # The loop gets a copy, because any thread may close the original when the group ends.
        try:
            reader, writer = await asyncio.open_connection(sock=link.dup())
        except OSError as error:
            raise RankLostError from error
        return cls(reader, writer)

    def send(self, message: bytes) -> None:
        """Queues a message, or drops it if the link has ended."""
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    def ask(self, number: int, message: bytes) -> asyncio.Future[Any]:
        """Sends a command, and returns the future of its result."""
        reply = asyncio.get_running_loop().create_future()
        if self._writer.is_closing():
            reply.set_exception(RankLostError())
        else:
            self._unanswered[number] = reply
            self.send(message)
        return reply

    async def messages(self) -> AsyncIterator[Any]:
        """Yields what arrives, until the other rank hangs up."""
        with contextlib.suppress(OSError, asyncio.IncompleteReadError):
            while True:
                length = int.from_bytes(await self._reader.readexactly(LENGTH_BYTES), "little")
                yield decode_message(bytearray(await self._reader.readexactly(length)))

    async def read_replies(self) -> None:
        """Resolves the futures of `ask`, until the link ends."""
        try:
            async for reply in self.messages():
                future = self._unanswered.pop(reply.number)
                if future.cancelled():
                    continue
                if reply.error is None:
                    future.set_result(reply.result)
                else:
                    future.set_exception(reply.error)
        finally:
            self.close()

    def close(self) -> None:
        """Hangs up, and fails the commands that have had no reply."""
        self._writer.close()
        for future in self._unanswered.values():
            if not future.done():
                future.set_exception(RankLostError())
        self._unanswered.clear()
