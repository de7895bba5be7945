"""One rank's gRPC server, and on rank 0 the engine behind it. It knows nothing of Ray."""

import asyncio
import contextlib
import functools
import logging
import secrets
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import grpc

from warmfleet.core.errors import UnavailableError
from warmfleet.core.options import FAREWELL_S, FleetOptions
from warmfleet.core.tasks import Tasks, first_of, heartbeat_s, wait_until
from warmfleet.models import Checkpoint
from warmfleet.proto import internal_pb2 as pb
from warmfleet.proto import internal_pb2_grpc as services
from warmfleet.proto.internal_pb2_grpc import ControllerServiceStub, WorkerServiceStub
from warmfleet.wire.channels import Credentials
from warmfleet.wire.generation import RequestKey, Submission
from warmfleet.wire.placement import Member, WorkerSlot
from warmfleet.workers.engine.assembly import assemble_engine
from warmfleet.workers.engine.engine import Engine
from warmfleet.workers.engine.loop import EngineLoop
from warmfleet.workers.engine.updates import WeightSwap
from warmfleet.workers.kv.disk import Disk, RankDisk
from warmfleet.workers.kv.tiers import BlockStore
from warmfleet.workers.runner.base import Runner
from warmfleet.workers.scheduler.kept import TENANT_SHARE, TOTAL_SHARE
from warmfleet.workers.serving.blocks import BlockService, Channels
from warmfleet.workers.serving.disks import DiskService, WorkerDisk
from warmfleet.workers.serving.mover import FleetMover
from warmfleet.workers.serving.reporter import Reporter
from warmfleet.workers.serving.service import Stream, Streams, WorkerService
from warmfleet.workers.serving.transport import BlockTransport

# Has a leaving worker's peers pull its prefixes.

_log = logging.getLogger(__name__)


async def hand_over(
    engine: EngineLoop, leaver: Member, controller_address: str | None, channels: Channels
) -> None:
    """The most valuable go first, and what has not gone within `FAREWELL_S` is lost."""
    counts: list[int] = []
    causes: list[str] = []

    async def bequeath(address: str, prefixes: list[bytes]) -> None:
        heir = WorkerServiceStub(channels.to(address))
        try:
            for prefix in prefixes:  # In turn, so that what they share is copied once.
                request = pb.AdoptRequest(address=leaver.address, prefix=prefix)
                counts.append((await heir.Adopt(request, metadata=channels.metadata)).num_blocks)
        except grpc.aio.AioRpcError as error:
            causes.append(error.code().name)

    if controller_address is None:
        return
    controller = ControllerServiceStub(channels.to(controller_address))
    try:
        async with asyncio.timeout(FAREWELL_S):
            legacy = await asyncio.wrap_future(engine.call(Engine.list_legacy))
            prefixes = [prefix.tobytes() for prefix in legacy]
            request = pb.NameHeirsRequest(slot=leaver.slot, prefixes=prefixes)
            heirs = await controller.NameHeirs(request, metadata=channels.metadata)
            shares = defaultdict(list)
            for address, prefix in zip(heirs.addresses, prefixes, strict=True):
                shares[address].append(prefix)
            await asyncio.gather(*(bequeath(*share) for share in shares.items() if share[0]))
    except (grpc.aio.AioRpcError, UnavailableError, TimeoutError) as error:
        causes.append(type(error).__name__)
    _log.info("Handed over.", extra={"blocks": sum(counts), "stopped_by": sorted(set(causes))})


# One rank's gRPC server, and on rank 0 the engine behind it. It knows nothing of Ray.

DRAIN_NOTICE_S = 1.0  # for the news to spread, and placed requests to come
_PIN_ATTEMPTS = 4


def open_store(runner: Runner, options: FleetOptions) -> BlockStore:
    return BlockStore(runner, options.host_cache_gb, options.tensor_parallel_size)


class RankServer:
    """Serves one rank's part of the worker's blocks."""

    def __init__(
        self,
        runner: Runner,
        options: FleetOptions,
        credentials: Credentials,
        host: str,
        rank: int = 0,
        store: BlockStore | None = None,
    ) -> None:
        """Pass a `store` to keep the pinning of a large host tier off the event loop."""
        self._options = options
        self._credentials = credentials
        self._store = store or open_store(runner, options)
        self._disk = RankDisk.open(self._store, options, rank)
        self.weights = WeightSwap(runner, options, self._disk)
        self._channels = Channels(credentials)
        self._transport = BlockTransport(self._store, credentials, host)
        self._blocks = BlockService(self._store, self._transport)
        self._server, self.address = credentials.listen(host)
        services.add_BlockServiceServicer_to_server(self._blocks, self._server)
        if self._disk is not None and rank:
            services.add_DiskServiceServicer_to_server(DiskService(self._disk), self._server)

    async def listen(self) -> None:
        self._transport.start()
        await self._server.start()

    async def stop(self) -> None:
        await self._server.stop(None)
        await self._transport.close()
        await self._channels.close()
        if self._disk is not None:
            await asyncio.to_thread(self._disk.close)


class WorkerServer(RankServer):
    """Rank 0, which also runs the engine, takes requests and reports to the controller."""

    engine: EngineLoop

    async def start(
        self,
        slot: WorkerSlot,
        epoch: int,
        other_ranks: Sequence[str] = (),
        checkpoint: Checkpoint | None = None,
        num_updates: int = 0,
    ) -> None:
        mover = FleetMover(self._blocks, self._channels, other_ranks)
        ranks = await mover.locate_ranks()
        disk: Disk | None = self._disk
        if self._disk is not None and other_ranks:
            disk = WorkerDisk(self._disk, self._channels, other_ranks)
        engine = await asyncio.to_thread(
            assemble_engine, self._store, mover, self._options, checkpoint, disk
        )
        if num_updates:
            engine.expect_weights(num_updates)
        on_loop: Callable[..., Any] = asyncio.get_running_loop().call_soon_threadsafe
        self._streams = Streams()
        self._pinning: dict[RequestKey, str] = {}  # the names of the pins that are being computed
        self.engine = EngineLoop(
            engine,
            on_output=functools.partial(on_loop, self._streams.deliver),
            on_news=lambda news: on_loop(self._reporter.post, news),
        )
        self._member = member = Member(slot, epoch, self.address)
        beat_s = heartbeat_s(self._options.hang_timeout)
        self._reporter = Reporter(member, self._credentials, self.engine.report, beat_s)
        self._service = WorkerService(self.engine, self._streams, self._reporter, ranks, beat_s)
        services.add_WorkerServiceServicer_to_server(self._service, self._server)
        self.engine.start()
        await self.listen()
        self._tasks = Tasks()
        self._running = self._tasks.start(self._run())

    def follow(self, controller_address: str | None) -> None:
        self._reporter.follow(controller_address)

    def problem(self) -> str | None:
        """Why this worker should be replaced."""
        if self.engine.done.done():
            return f"its engine stopped: {self.engine.done.exception()!r}"
        if self.engine.step_age_s > self._options.step_timeout:
            return f"a step ran for more than {self._options.step_timeout:g} s"
        return "its reports stopped" if self._running.done() else None

    async def await_problem(self, timeout_s: float) -> str | None:
        stuck_in_s = self._options.step_timeout - self.engine.step_age_s
        await asyncio.wait([self._running], timeout=min(timeout_s, stuck_in_s + 0.01))
        return self.problem()

    async def pin(self, submission: Submission) -> str | None:
        """Computes a prompt that asks to be kept. Returns the reason if it is not."""
        for _ in range(_PIN_ATTEMPTS):
            num_resets = self.engine.num_resets
            refusal = await self._try_to_pin(submission)
            # A reset discards the blocks that were computed so far, which is no lack of room.
            if refusal is None or self.engine.num_resets == num_resets:
                return refusal
        raise UnavailableError("The cache was reset each time that the prompt was computed.")

    async def _try_to_pin(self, submission: Submission) -> str | None:
        info, num_tokens = self._store.runner.info, len(submission.prompt)
        no_room = (
            f"no worker has room to pin one of {num_tokens} tokens: of a pool's {info.num_blocks} "
            f"blocks, a tenant's pins may take {int(info.num_blocks * TENANT_SHARE)} and all pins "
            f"{int(info.num_blocks * TOTAL_SHARE)}."
        )
        if len(submission.hashes) * info.spec.groups.has_full > info.num_blocks * TENANT_SHARE:
            return no_room
        submission, stream = replace(submission, key=RequestKey(secrets.randbits(63))), Stream()
        self._streams.add(submission, stream)
        assert submission.keep is not None
        self._pinning[submission.key] = submission.keep.pin
        self.engine.submit(submission)
        try:
            while submission.key in self._pinning and not self._running.done():
                for output in await stream.take(DRAIN_NOTICE_S):
                    for failure in output.failures:
                        return failure.message
                    for start in output.starts:
                        return None if start.is_kept else no_room
        finally:
            self._pinning.pop(submission.key, None)
            for key in self._streams.close(stream):
                self.engine.cancel(key)
        raise UnavailableError("The worker has stopped, or the pin is no longer wanted.")

    async def keep_pins(self, wanted: set[str]) -> set[str]:
        """Drops all other pins, also those that are being computed. Returns those that it holds."""
        for key in [key for key, name in self._pinning.items() if name not in wanted]:
            del self._pinning[key]
            self.engine.cancel(key)
        return await asyncio.wrap_future(self.engine.call(lambda engine: engine.keep_pins(wanted)))

    async def drain(self) -> None:
        """Takes no new requests, and waits for the running ones within the grace period. Then
        leaves its prefixes to its peers and to the disk.
        """
        self._service.drain()
        await asyncio.sleep(DRAIN_NOTICE_S)
        await wait_until(lambda: not self._streams, self._options.drain_timeout)
        controller = self._reporter.controller_address
        await asyncio.gather(
            hand_over(self.engine, self._member, controller, self._channels), self.flush()
        )

    async def flush(self) -> None:
        """Waits, for a bounded time, until what is due on the disk has been written."""
        with contextlib.suppress(UnavailableError, TimeoutError):
            await asyncio.wait_for(asyncio.wrap_future(self.engine.flush()), FAREWELL_S)

    async def stop(self) -> None:
        await self._tasks.close()
        await super().stop()
        await asyncio.to_thread(self.engine.stop)

    async def _run(self) -> None:
        """Hangs up on everyone when the engine dies, so that its streams move at once."""
        with contextlib.suppress(Exception):  # `problem` tells the supervisor.
            await first_of(self._reporter.run(), asyncio.wrap_future(self.engine.done))
        await self._server.stop(None)
