"""The disk tier of a worker with several ranks. Each has its own files, maybe on its own node."""

import asyncio
from collections.abc import Coroutine, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np

from warmfleet.core.arrays import BlockIds, Bytes, Hashes, Ints
from warmfleet.proto import internal_pb2 as pb
from warmfleet.proto.internal_pb2_grpc import DiskServiceServicer, DiskServiceStub
from warmfleet.wire.codec import unpack, unpack_hashes
from warmfleet.workers.kv.disk import RankDisk, Written
from warmfleet.workers.kv.disk_runs import BlockRun
from warmfleet.workers.scheduler.transfers import DiskSource, Prefix
from warmfleet.workers.serving.blocks import Channels, decode_places, encode_places
from warmfleet.workers.serving.mover import all_of

_T = TypeVar("_T")


class WorkerDisk:
    """Rank 0's `Disk`. A block counts as read once every rank has read its part, and all write
    what any lacks. Make it on the event loop.
    """

    def __init__(self, own: RankDisk, channels: Channels, other_ranks: Sequence[str]) -> None:
        self._own = own
        self._channels = channels
        self._other_ranks = other_ranks
        self._loop = asyncio.get_running_loop()

    def look_up(self, questions: Sequence[tuple[Hashes, int]]) -> Future[list[int]]:
        return self._own.look_up(questions)

    def load(self, source: DiskSource, hashes: Hashes, block_ids: BlockIds) -> Future[int]:
        request = pb.LoadRequest(
            prefix=source.prefix.tobytes(),
            start=source.start,
            hashes=hashes.tobytes(),
            block_ids=block_ids.tobytes(),
        )

        async def load() -> int:
            own, others = await self._ask(
                self._own.load(source, hashes, block_ids), "Load", request
            )
            return int(min(own, *(reply.num_blocks for reply in others)))

        return self._start(load())

    def survey(self, prefixes: Sequence[Prefix]) -> Future[list[BlockRun]]:
        async def survey() -> list[BlockRun]:
            request = pb.SurveyRequest(
                prefixes=[pb.Prefix(hashes=p.hashes.tobytes(), ends=p.ends) for p in prefixes]
            )
            runs, others = await self._ask(self._own.survey(prefixes), "Survey", request)
            runs += [run for reply in others for run in _decode_runs(reply.runs)]
            return list({run.hashes.tobytes(): run for run in runs}.values())

        return self._start(survey())

    def stage(self, tiers: Bytes, places: Ints) -> Future[None]:
        async def stage() -> None:
            request = pb.StageRequest(blocks=encode_places(tiers, places))
            await self._ask(self._own.stage(tiers, places), "Stage", request)

        return self._start(stage())

    def write(self, runs: Sequence[BlockRun]) -> Future[Written]:
        async def write() -> Written:
            request = pb.WriteRequest(runs=_encode_runs(runs))
            own, others = await self._ask(self._own.write(runs), "Write", request)
            num_blocks = min(each.num_blocks for each in (own, *others))
            num_failures = sum(each.num_failures for each in (own, *others))
            return Written(num_blocks, num_failures, own.used_bytes)

        return self._start(write())

    def clear(self) -> Future[int]:
        async def clear() -> int:
            return (await self._ask(self._own.clear(), "Clear", pb.ClearRequest()))[0]

        return self._start(clear())

    def _start(self, work: Coroutine[Any, Any, _T]) -> Future[_T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def _ask(self, own: Future[_T], method: str, request: Any) -> tuple[_T, list[Any]]:
        stubs = [DiskServiceStub(self._channels.to(address)) for address in self._other_ranks]
        calls = [getattr(stub, method)(request, metadata=self._channels.metadata) for stub in stubs]
        ours, *theirs = await all_of(asyncio.wrap_future(own), *calls)
        return ours, theirs


class DiskService(DiskServiceServicer):
    def __init__(self, disk: RankDisk) -> None:
        self._disk = disk

    async def Load(self, request: pb.LoadRequest, context: Any) -> pb.LoadResponse:
        source = DiskSource(unpack_hashes(request.prefix), request.start)
        hashes, block_ids = unpack_hashes(request.hashes), unpack(request.block_ids, np.int32)
        loading = self._disk.load(source, hashes, block_ids)
        return pb.LoadResponse(num_blocks=await asyncio.wrap_future(loading))

    async def Survey(self, request: pb.SurveyRequest, context: Any) -> pb.SurveyResponse:
        prefixes = [Prefix(unpack_hashes(p.hashes), frozenset(p.ends)) for p in request.prefixes]
        runs = await asyncio.wrap_future(self._disk.survey(prefixes))
        return pb.SurveyResponse(runs=_encode_runs(runs))

    async def Stage(self, request: pb.StageRequest, context: Any) -> pb.StageResponse:
        await asyncio.wrap_future(self._disk.stage(*decode_places(request.blocks)))
        return pb.StageResponse()

    async def Write(self, request: pb.WriteRequest, context: Any) -> pb.WriteResponse:
        written = await asyncio.wrap_future(self._disk.write(_decode_runs(request.runs)))
        return pb.WriteResponse(num_blocks=written.num_blocks, num_failures=written.num_failures)

    async def Clear(self, request: pb.ClearRequest, context: Any) -> pb.ClearResponse:
        await asyncio.wrap_future(self._disk.clear())
        return pb.ClearResponse()


def _encode_runs(runs: Iterable[BlockRun]) -> list[pb.Run]:
    return [pb.Run(hashes=run.hashes.tobytes(), used_ns=run.used_ns) for run in runs]


def _decode_runs(messages: Iterable[pb.Run]) -> list[BlockRun]:
    return [BlockRun(unpack_hashes(message.hashes), message.used_ns) for message in messages]
