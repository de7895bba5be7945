"""Runs a `Supervisor` in a Ray actor, and starts the fleet's other actors for it."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import grpc
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from warmfleet.controller.actor import ControllerActor
from warmfleet.controller.scaling import SizeLimits
from warmfleet.controller.store.archive import Archive, RayKeyValues
from warmfleet.controller.store.service import StoreActor
from warmfleet.controller.supervisor.desired import DesiredState, FleetRecord
from warmfleet.controller.supervisor.plan import FleetPlan
from warmfleet.controller.supervisor.shared import RankActors
from warmfleet.controller.supervisor.supervisor import Supervisor
from warmfleet.proto import internal_pb2 as pb
from warmfleet.proto.internal_pb2_grpc import ControllerServiceStub
from warmfleet.wire.actor import ON_HEAD, FleetActor, start_actor
from warmfleet.wire.channels import Credentials
from warmfleet.workers.serving.actor import WorkerActor

RANKING_TIMEOUT_S = 2.0


class SupervisorActor(Supervisor, FleetActor):
    """Makes a supervisor's methods callable through Ray, and resumes the fleet after a restart."""

    async def __init__(self, plan: FleetPlan, is_detached: bool) -> None:  # type: ignore[misc]
        options = plan.options
        first = FleetRecord(Credentials.create(options.internal_tls), SizeLimits.of(options).first)
        archive = await _open_archive(plan, is_detached)
        # Only a detached supervisor is restarted, but the store of any fleet is.
        desired = DesiredState(first, archive if is_detached else None)
        resumed = await desired.resume()
        credentials = desired.record.credentials
        FleetActor.__init__(self, options, credentials, {"part": "supervisor"})
        Supervisor.__init__(self, plan, RayRuntime(plan, credentials), desired, resumed, archive)
        # Whoever launched the fleet calls `start`, but nobody does after a restart.
        if resumed is not None:
            await self.start()


class RayRuntime:
    """Is the `ActorRuntime` of a Ray cluster. The actors that it starts end with this process."""

    def __init__(self, plan: FleetPlan, credentials: Credentials) -> None:
        self._plan = plan
        self._credentials = credentials

    def start_controller(self) -> Any:
        return self._start(ControllerActor, {"part": "controller"}, **ON_HEAD)

    def start_store(self) -> Any:
        return self._start(StoreActor, {"part": "store"}, **ON_HEAD)

    def start_ranks(self, worker_id: int, ranks: RankActors) -> None:
        num_ranks = self._plan.options.tensor_parallel_size
        resources = self._plan.rank_resources
        # A worker's ranks talk at every layer, so they go close together. Workers are spread out.
        if num_ranks > 1 and resources:
            bundles = [resources] * num_ranks
            ranks.placement_group = ray.util.placement_group(bundles, strategy="PACK")
        for rank in range(num_ranks):
            strategy: object = "SPREAD"
            if ranks.placement_group is not None:
                strategy = PlacementGroupSchedulingStrategy(ranks.placement_group, rank)
            actor = self._start(
                WorkerActor,
                {"part": "worker", "worker": worker_id, "rank": rank},
                num_cpus=self._plan.cpus_per_rank,
                num_gpus=self._plan.gpus_per_rank,
                scheduling_strategy=strategy,
            )
            ranks.handles.append(actor)

    def kill(self, actor: Any) -> None:
        ray.kill(actor)

    def kill_ranks(self, ranks: RankActors) -> None:
        for actor in ranks.handles:
            ray.kill(actor)
        if ranks.placement_group is not None:
            ray.util.remove_placement_group(ranks.placement_group)

    def free_resources(self) -> Mapping[str, float]:
        free: dict[str, float] = ray.available_resources()
        return free

    async def rank_leavers(self, controller_address: str) -> Sequence[int]:
        with contextlib.suppress(grpc.aio.AioRpcError):
            async with self._credentials.connect(controller_address) as channel:
                reply = await ControllerServiceStub(channel).RankLeavers(
                    pb.RankLeaversRequest(),
                    timeout=RANKING_TIMEOUT_S,
                    metadata=self._credentials.metadata,
                )
            return list(reply.worker_ids)
        return ()

    def _start(self, kind: type, log_context: dict[str, object], **ray_options: Any) -> Any:
        return start_actor(kind, self._plan.options, self._credentials, log_context, **ray_options)


async def _open_archive(plan: FleetPlan, is_detached: bool) -> Archive | None:
    """Opens the fleet's archive, unless the fleet ends with its command and the cluster does not.

    If that command were killed, nobody would be left to erase the users' text.
    """
    if not (is_detached or plan.is_embedded):
        return None
    # An actor keeps its id when Ray restarts it.
    archive_id = str(ray.get_runtime_context().get_actor_id())
    archive = Archive(RayKeyValues(), plan.options.name, archive_id)
    await archive.open()
    return archive
