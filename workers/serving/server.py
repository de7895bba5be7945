"""Runs a worker on rank 0: its engine, its gRPC server and its reports. It knows nothing of Ray."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

from warmfleet.core.errors import UnavailableError
from warmfleet.core.options import FAREWELL_S, FleetOptions
from warmfleet.core.ownership import ForgetOrder, ForgottenCounts, PastForget
from warmfleet.core.spec import FleetSpec
from warmfleet.core.tasks import Tasks, first_of, heartbeat_s, wait_until
from warmfleet.core.work_clock import WorkClock
from warmfleet.models import Checkpoint
from warmfleet.proto.internal_pb2_grpc import add_WorkerServiceServicer_to_server
from warmfleet.wire.channels import Credentials
from warmfleet.wire.generation import Submission
from warmfleet.wire.message_streams import StreamKind, StreamPort
from warmfleet.wire.placement import Member, WorkerId
from warmfleet.workers.engine.assembly import assemble_engine
from warmfleet.workers.engine.engine import Engine
from warmfleet.workers.engine.loop import EngineLoop
from warmfleet.workers.kv.disk import Disk
from warmfleet.workers.kv.disk_format import Deletion
from warmfleet.workers.parallel.links import RankLostError
from warmfleet.workers.runner.base import Runner
from warmfleet.workers.serving.disks import WorkerDisk
from warmfleet.workers.serving.mover import FleetMover
from warmfleet.workers.serving.peers import Channels, Handover
from warmfleet.workers.serving.pins import Pinner
from warmfleet.workers.serving.rank import Rank, open_store
from warmfleet.workers.serving.reporter import Reporter
from warmfleet.workers.serving.service import WorkerService
from warmfleet.workers.serving.streams import Streams

DRAIN_NOTICE_S = 1.0  # for the news to spread, and placed requests to come


class WorkerServer:
    """Takes a worker's requests, runs its engine, and reports to the controller.

    The rest of the fleet talks only to this server. It passes on to the other ranks whatever
    concerns them.
    """

    engine: EngineLoop  # once it has started

    def __init__(
        self,
        runner: Runner,
        options: FleetOptions,
        credentials: Credentials,
        host: str,
        rank: Rank | None = None,
    ) -> None:
        """Pass the runner's `rank` to keep the pinning of a large host tier off the event loop."""
        self._runner = runner
        self._options = options
        self._credentials = credentials
        self._rank = rank or Rank(open_store(runner, options), options, credentials, host)
        self._commands = self._rank.commands
        self._channels = Channels(credentials)
        self._streams = Streams()
        self._tasks = Tasks()
        self._server, self.address = credentials.listen(host)
        self._stream_port = StreamPort(credentials, host, self._server)

    async def start(
        self,
        worker_id: WorkerId,
        epoch: int,
        checkpoint: Checkpoint | None = None,
        num_updates: int = 0,
        step_clock: WorkClock | None = None,
    ) -> None:
        """Starts to serve. Without a checkpoint, whose tokenizer they need, it refuses grammars."""
        await self._rank.start()
        transports = await self._commands.run_on_all(self._rank.locate_transport)
        engine = await self._assemble_engine(checkpoint)
        if num_updates:
            engine.expect_weights(num_updates)

        # The engine calls back on its own thread, and all that it feeds lives on the event loop.
        on_loop: Callable[..., Any] = asyncio.get_running_loop().call_soon_threadsafe
        self.engine = EngineLoop(
            engine,
            on_output=functools.partial(on_loop, self._streams.deliver),
            on_news=lambda news: on_loop(self._reporter.post, news),
            step_clock=step_clock,
        )
        self._member = Member(worker_id, epoch, self.address)
        beat_s = heartbeat_s(self._options.hang_timeout)
        self._reporter = Reporter(
            self._member,
            self._credentials,
            self.engine.report,
            beat_s,
            on_connected=lambda: self.engine.call(Engine.announce_disk),
        )
        self._service = WorkerService(
            self.engine, self._streams, self._reporter, transports=transports, beat_s=beat_s
        )
        add_WorkerServiceServicer_to_server(self._service, self._server)

        self.engine.start()
        await self._stream_port.start({StreamKind.GENERATE: self._service.generate})
        await self._server.start()
        self._running = self._tasks.start(self._run())
        self._pinner = Pinner(self.engine, self._streams, self._runner.info, stopped=self._running)

    def follow(self, controller_address: str | None) -> None:
        """Reports to this controller from now on, or to none."""
        self._reporter.follow(controller_address)

    async def share_machines(self, num_neighbours: Sequence[int]) -> None:
        """Tells each rank how many ranks its machine has, so that it takes its share of cores."""
        with contextlib.suppress(RankLostError):  # The supervisor hears of that from the rank.
            await self._commands.run_on_all(self._rank.share_machine, num_neighbours)

    def problem(self) -> str | None:
        """Returns why this worker should be replaced, or None while it is healthy."""
        if self.engine.done.done():
            return f"its engine stopped: {self.engine.done.exception()!r}"
        if self.engine.step_age_s > self._options.step_timeout:
            return f"a step ran for more than {self._options.step_timeout:g} s"
        if self._running.done():
            return "its reports stopped"
        return None

    async def await_problem(self, timeout_s: float) -> str | None:
        """Returns `problem()` after `timeout_s`, or as soon as there may be one."""
        stuck_in_s = self._options.step_timeout - self.engine.step_age_s
        await asyncio.wait([self._running], timeout=min(timeout_s, stuck_in_s + 0.01))
        return self.problem()

    async def pin(self, submission: Submission) -> str | None:
        """Computes a prompt and keeps its blocks. Returns None, or else why they are not kept."""
        return await self._pinner.pin(submission)

    async def keep_pins(self, wanted: set[str]) -> set[str]:
        """Drops all other pins, also those that are being computed. Returns those that it holds."""
        return await self._pinner.keep_only(wanted)

    async def forget(self, order: ForgetOrder, before_unix_s: float) -> ForgottenCounts:
        """Ends an order's requests, deletes all that is held of its owners, and counts by place."""
        # The order's time is by another machine's clock, which may be behind this one's.
        forgotten = self.engine.forget(order, max(before_unix_s, time.time()))
        return await asyncio.shield(asyncio.wrap_future(forgotten))

    async def forget_on_disk(self, past: Sequence[PastForget]) -> None:
        """Deletes the files that earlier orders would have, had this worker's disk been in use."""
        if past:
            deletions = [Deletion(each.order, each.at_unix_s) for each in past]
            await asyncio.shield(asyncio.wrap_future(self.engine.delete_files(deletions)))

    async def stage_update(
        self, model: str, revision: str | None, model_files: dict[str, bytes]
    ) -> list[tuple[FleetSpec, str | None]]:
        """Loads new weights beside the old on every rank. Returns each rank's spec and commit."""
        command = self._rank.stage_weights
        return await self._commands.run_on_all(command, model, revision, model_files)

    async def apply_update(self, num_updates: int) -> None:
        """Swaps the staged weights in on every rank."""
        # The engine is told first, so that no rank swaps under a request.
        await asyncio.wrap_future(self.engine.expect_weights(num_updates))
        await self._commands.run_on_all(self._rank.swap_weights)

    async def discard_update(self) -> None:
        """Frees the staged weights on every rank."""
        await self._commands.run_on_all(self._rank.discard_weights)

    async def drain(self) -> None:
        """Takes no new requests, and waits for the running ones within the grace period.

        Then it leaves its prefixes to its peers and to the disk.
        """
        self._service.drain()
        await asyncio.sleep(DRAIN_NOTICE_S)
        await wait_until(lambda: not self._streams, self._options.drain_timeout)
        handover = Handover(self.engine, self._member, self._channels)
        await asyncio.gather(handover.run(self._reporter.controller_address), self.flush())

    async def flush(self) -> None:
        """Waits, for a bounded time, until what is due on the disk has been written."""
        with contextlib.suppress(UnavailableError, TimeoutError):
            await asyncio.wait_for(asyncio.wrap_future(self.engine.flush()), FAREWELL_S)

    async def stop(self) -> None:
        """Stops at once, and hangs up on the requests that are running."""
        await self._tasks.close()
        await self._stream_port.stop()
        await self._server.stop(None)
        await self._rank.stop()
        await self._channels.close()
        await asyncio.to_thread(self.engine.stop)

    async def _assemble_engine(self, checkpoint: Checkpoint | None) -> Engine:
        """Returns an engine whose copies reach every rank."""
        mover = FleetMover(self._rank, self._channels)
        disk: Disk | None = self._rank.disk
        if disk is not None and self._commands.num_ranks > 1:
            disk = WorkerDisk(self._rank)
        rank = self._rank
        return await asyncio.to_thread(
            assemble_engine, rank.store, mover, self._options, checkpoint, disk, rank.tower
        )

    async def _run(self) -> None:
        """Reports until the engine dies. Then it hangs up, so that its requests move at once."""
        with contextlib.suppress(Exception):  # `problem` tells the supervisor.
            await first_of(self._reporter.run(), asyncio.wrap_future(self.engine.done))
        await self._stream_port.stop()
        await self._server.stop(None)
