"""Streams an engine's news to the controller."""

import asyncio
import dataclasses
import time
from collections.abc import Callable
from typing import NamedTuple

from warmfleet.cache.events import CacheEvents
from warmfleet.core.tasks import Outbox, first_of, wait_for_event, wait_until
from warmfleet.proto import internal_pb2 as pb
from warmfleet.wire.channels import Credentials
from warmfleet.wire.codec import encode
from warmfleet.wire.message_streams import PEER_ERRORS, MessageStream, StreamKind, open_stream
from warmfleet.wire.placement import Member
from warmfleet.wire.reports import MIN_REPORT_INTERVAL_S, EngineNews, WorkerReport, WorkerStats

DIGEST_INTERVAL_S = 5.0
MAX_UNSENT_NEWS = 4096
RECONNECT_S = 0.5


class _PostedNews(NamedTuple):
    """Holds news that waits to be sent."""

    news: EngineNews
    posted_at: float


def merge_news(items: list[EngineNews]) -> list[EngineNews]:
    """Joins consecutive news into fewer reports that have the same effect.

    A snapshot stands alone, since it replaces what came before. A digest ends its report, since it
    describes the cache at that point.
    """
    runs: list[list[EngineNews]] = [[]]
    for news in items:
        if news.is_snapshot:
            runs.append([])
        runs[-1].append(news)
        if news.is_snapshot or news.digest is not None:
            runs.append([])
    return [
        dataclasses.replace(
            run[-1],
            events=CacheEvents.join(*(news.events for news in run)),
            accepted=tuple(key for news in run for key in news.accepted),
            settled=tuple(key for news in run for key in news.settled),
        )
        for run in runs
        if run
    ]


class Reporter:
    """Keeps a stream open to the controller, and sends it the worker's cache events and load.

    Each connection starts with a snapshot, so news that could not be sent is simply dropped.
    """

    def __init__(
        self,
        member: Member,
        credentials: Credentials,
        ask: Callable[..., object],
        beat_s: float,
        on_connected: Callable[[], object] = lambda: None,
    ) -> None:
        """`ask(snapshot=..., digest=...)` makes the engine send news, idle or not.

        `on_connected` is called when a controller has been sent a connection's first snapshot.
        """
        self._on_connected = on_connected
        self.draining = False
        self._beat_s = beat_s
        self._interval_s = MIN_REPORT_INTERVAL_S
        self._sequence = 0
        self._member = member
        self._credentials = credentials
        self._ask = ask
        self._address: str | None = None
        self._moved = asyncio.Event()
        self._stats = WorkerStats()
        self._outbox: Outbox[_PostedNews] | None = None  # None while there is no connection
        self._overflowed = asyncio.Event()
        self._last_snapshot_at = 0.0

    def follow(self, controller_address: str | None) -> None:
        """Reports to this controller from now on, or to none."""
        if controller_address != self._address:
            self._address = controller_address
            self._moved.set()

    @property
    def controller_address(self) -> str | None:
        """The controller that it reports to, if there is one."""
        return self._address

    def drain(self) -> None:
        """Tells the controller at once that the worker takes no new requests."""
        self.draining = True
        if self._outbox is not None:
            self._outbox.wake()

    def post(self, news: EngineNews) -> None:
        """Queues news for the controller, if there is a connection."""
        self._stats = news.stats
        if self._outbox is None:
            return
        if len(self._outbox) < MAX_UNSENT_NEWS:
            self._outbox.put(_PostedNews(news, time.monotonic()))
        else:
            # The controller has fallen behind. Reconnect, so that a snapshot replaces the backlog.
            self._outbox = None
            self._overflowed.set()

    async def send_snapshot(self) -> int:
        """Has a snapshot sent. Returns the number of a report that shows all up to now."""
        asked_at = time.monotonic()
        self._ask(snapshot=True)
        await wait_until(lambda: self._last_snapshot_at >= asked_at)
        return self._sequence

    async def run(self) -> None:
        """Connects to the controller, and again whenever the stream ends. It never returns."""
        while True:
            self._moved.clear()
            if self._address is not None:
                await self._connect(self._address)
            await wait_for_event(self._moved, RECONNECT_S)

    async def _connect(self, address: str) -> None:
        """Reports on one stream, until it breaks, falls behind or the controller moves."""
        self._outbox = Outbox()
        outbox = self._outbox
        self._overflowed.clear()
        self._interval_s = MIN_REPORT_INTERVAL_S
        self._ask(snapshot=True)
        try:
            await first_of(self._talk(address, outbox), self._moved.wait(), self._overflowed.wait())
        except PEER_ERRORS:
            pass  # The supervisor reports a dead controller, and will name the next.
        finally:
            self._outbox = None

    async def _talk(self, address: str, outbox: Outbox[_PostedNews]) -> None:
        async with open_stream(self._credentials, address, StreamKind.REPORT) as stream:
            sending = self._send(stream, outbox)
            await first_of(sending, self._answer(stream), self._ask_for_digests())

    async def _send(self, stream: MessageStream, outbox: Outbox[_PostedNews]) -> None:
        """Sends what has gathered in the outbox, no more often than the controller allows."""
        has_snapshot = False
        while True:
            items = await outbox.take(self._beat_s)
            if not items:  # A heartbeat is due.
                items = [_PostedNews(EngineNews(self._stats), time.monotonic())]
            snapshots_at = [item.posted_at for item in items if item.news.is_snapshot]
            if not (has_snapshot or snapshots_at):
                continue  # The snapshot that is on its way will include this news.
            for news in merge_news([item.news for item in items]):
                self._sequence += 1
                age_s = time.monotonic() - items[0].posted_at
                report = WorkerReport(self._member, self._sequence, news, self.draining, age_s)
                await stream.write(encode(pb.ReportRequest, report))
            if not has_snapshot:
                has_snapshot = True
                self._on_connected()
            self._last_snapshot_at = max([self._last_snapshot_at, *snapshots_at])
            await asyncio.sleep(self._interval_s)

    async def _answer(self, stream: MessageStream) -> None:
        """Follows the controller's wishes: how often to report, and when to send a snapshot."""
        while True:
            response = await stream.read(pb.ReportResponse)
            self._interval_s = min(response.interval_s, self._beat_s)
            if response.wants_snapshot:
                self._ask(snapshot=True)

    async def _ask_for_digests(self) -> None:
        """Has a digest of the cache sent regularly, by which the controller notices drift."""
        while True:
            await asyncio.sleep(DIGEST_INTERVAL_S)
            self._ask(digest=True)
