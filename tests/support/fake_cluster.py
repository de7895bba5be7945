"""A supervisor whose actors are objects in this process, so that a test can make each one fail."""

import asyncio
import itertools
import os
from importlib.metadata import version
from types import SimpleNamespace

from ray.exceptions import RayActorError

from support.key_values import DictKeyValues
from support.pin_holders import Holder, until
from warmfleet.controller.scaling import Reading, SizeLimits
from warmfleet.controller.supervisor.desired import DesiredState, FleetRecord
from warmfleet.controller.supervisor.plan import FleetPlan
from warmfleet.controller.supervisor.supervisor import Supervisor
from warmfleet.core.errors import ModelError
from warmfleet.core.options import FleetOptions
from warmfleet.core.spec import FleetSpec
from warmfleet.core.tasks import first_of
from warmfleet.models.lora_fitting import AdapterRoom
from warmfleet.wire.actor import ActorLocation
from warmfleet.wire.channels import Credentials
from warmfleet.wire.status import IndexStats
from warmfleet.workers.serving.actor import LoadedRank

MODEL_FILES = {"config.json": b"{}"}
_pids = itertools.count(os.getpid())


def spec_of(model):
    return FleetSpec(model, "float32", "none", 16, 1, 4096)


class Handle:
    """Calls an actor as Ray does: `handle.method.remote(...)`, which fails once it is dead."""

    def __init__(self, actor):
        self.actor = actor

    def __getattr__(self, name):
        method = getattr(self.actor, name)

        async def answer(arguments):
            await self.actor.awake.wait()
            return await method(*arguments)

        async def die():
            await self.actor.dead.wait()
            raise RayActorError

        async def remote(*arguments):
            return await first_of(die(), answer(arguments))

        return SimpleNamespace(remote=remote)


class Actor:
    """Set `dead` to kill it, and clear `awake` to make it hang."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.pid = next(_pids)
        self.dead, self.awake = asyncio.Event(), asyncio.Event()
        self.awake.set()

    async def locate(self):
        return ActorLocation("node", "name", "127.0.0.1", self.pid, self.cluster.version)

    async def heartbeat(self, hold_s):
        await asyncio.sleep(min(hold_s, 0.02))


class HeadActor(Actor):
    """A controller or a store."""

    async def prepare(self):
        pass

    async def serve(self, *arguments):
        self.served_with = arguments
        return f"address-{self.pid}"

    async def forget(self, order):
        self.cluster.forgotten.append("store")
        return {"stored_responses": 1}

    async def read_load(self):
        return Reading(self.cluster.load, IndexStats(curve_hit_tokens=self.cluster.no_hits))


class Rank(Actor, Holder):
    def __init__(self, cluster):
        Actor.__init__(self, cluster)
        Holder.__init__(self)
        self.model = self.staged = self.problem = self.controller = self.meeting = None
        self.adapters, self.has_flushed, self.can_swap = set(), False, True
        self.num_blocks, self.past_orders = 5, []
        self.drained = asyncio.Event()
        self.drained.set()

    async def locate(self):
        await self.cluster.has_room.wait()
        return await super().locate()

    async def free_port(self):
        return 1

    async def load(self, order, rank, num_neighbours):
        self.model, self.model_files = self._read(order.options.model), order.model_files
        room = AdapterRoom(1, 8, {"module": (8, 8)})
        info = SimpleNamespace(spec=spec_of(self.model), description="fake", adapters=room)
        return LoadedRank(info, f"address-{self.pid}", None)

    async def start_serving(self, worker_id, epoch, num_updates):
        self.num_updates = num_updates

    async def check(self, hold_s):
        await self.heartbeat(hold_s)
        return self.problem

    async def meet_at(self, meeting):
        self.meeting = meeting

    async def inform_worker(self, controller_address, num_neighbours):
        if self.controller is None:
            self.adapters_when_listed = set(self.adapters)
        self.controller, self.num_neighbours = controller_address, num_neighbours

    async def read_model_files(self):
        return MODEL_FILES

    async def stage_update(self, model, revision, model_files):
        self.staged = self._read(model)
        return [(spec_of(self.staged), None)]

    async def apply_update(self, num_updates):
        if not self.can_swap:
            raise ModelError("It cannot swap.")
        self.model, self.staged, self.num_updates = self.staged, None, num_updates

    async def discard_update(self):
        self.staged = None

    async def add_adapter(self, packed):
        self.adapters.add(packed)

    async def keep_adapters(self, digests):
        return set()

    async def forget(self, order, before_unix_s):
        self.cluster.forgotten.append("worker")
        num_blocks, self.num_blocks = self.num_blocks, 0
        return {"device_blocks": num_blocks}

    async def forget_on_disk(self, past):
        assert self.controller is None  # No request can have reached it.
        self.past_orders = [each.order for each in past]

    async def drain(self):
        await self.drained.wait()

    async def flush(self):
        self.has_flushed = True

    def _read(self, model):
        if model not in self.cluster.folders:
            raise ModelError(f"{model} is gone.")
        return self.cluster.folders[model]


class FakeCluster:
    """An `ActorRuntime`, and the key-value store that outlives a supervisor."""

    def __init__(self):
        self.folders = {"base": "base", "next": "next"}  # the weights that each has
        self.version = version("warmfleet")
        self.has_room = asyncio.Event()
        self.has_room.set()
        self.load, self.no_hits, self.cheapest_first = {}, (), ()
        self.stored = DictKeyValues()
        self.actors, self.ranks = [], {}  # all that ever started; each worker's latest
        self.forgotten = []  # the kinds of actor that were told to forget, in order
        self.supervisor = None

    async def start(self, max_gpus=None, **options):
        """Starts a supervisor, which resumes if there has been one."""
        options = FleetOptions(**{"model": "base", "workers": 2} | options)
        first = FleetRecord(Credentials.create(), SizeLimits.of(options).first)
        archive = self.stored.archive()
        desired = DesiredState(first, archive)
        plan = FleetPlan(options, cpus_per_rank=0, gpus_per_rank=1, max_gpus=max_gpus)
        self.supervisor = Supervisor(plan, self, desired, await desired.resume(), archive)
        await self.supervisor.start()
        return self.supervisor

    async def crash(self):
        """Ends the supervisor and its actors, and leaves the archive."""
        await self.supervisor._tasks.close()
        await self.supervisor._pins.close()

    async def view_when(self, condition):
        async with asyncio.timeout(60):
            while not condition(view := await self.supervisor.view()):
                await asyncio.sleep(0.005)
        return view

    async def whole(self, restarts=None):
        """Waits until the fleet has its size, and all its parts are ready and know each other."""

        def is_whole(view):
            workers = view.status.workers
            return (
                view.status.is_whole
                and len(workers) == view.status.wanted_workers
                and restarts in (None, [worker.restarts for worker in workers])
                and all(self.ranks[w.id][0].controller == view.controller_address for w in workers)
            )

        return await self.view_when(is_whole)

    async def has_stored_model_files(self):
        await until(lambda: self.stored.holds(b"config.json"))

    def living(self):
        return [actor for actor in self.actors if not actor.dead.is_set()]

    def start_controller(self):
        self.controller = HeadActor(self)
        return self._handle(self.controller)

    def start_store(self):
        self.store = HeadActor(self)
        return self._handle(self.store)

    def start_ranks(self, worker_id, ranks):
        size = self.supervisor._options.tensor_parallel_size
        self.ranks[worker_id] = [Rank(self) for _ in range(size)]
        ranks.handles += map(self._handle, self.ranks[worker_id])

    def kill(self, handle):
        handle.actor.dead.set()

    def kill_ranks(self, ranks):
        for handle in ranks.handles:
            self.kill(handle)

    def free_resources(self):
        return {}

    async def rank_leavers(self, controller_address):
        return self.cheapest_first

    def _handle(self, actor):
        self.actors.append(actor)
        return Handle(actor)
