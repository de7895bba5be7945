"""What the parts of a supervisor share, and what they need from the cluster."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from warmfleet.controller.supervisor.desired import DesiredState
from warmfleet.controller.supervisor.lora_registry import FleetAdapters
from warmfleet.controller.supervisor.plan import FleetPlan
from warmfleet.core.errors import StartupError
from warmfleet.core.option_values import SpeculativeConfig
from warmfleet.core.options import EngineOptions
from warmfleet.core.spec import MTP_DIGEST, FleetSpec
from warmfleet.workers.parallel.links import ExpertsMeeting


@dataclass(slots=True)
class RankActors:
    """Holds the actors of one run of a worker, in the order of their ranks."""

    handles: list[Any] = field(default_factory=list)
    placement_group: Any = None  # reserves room for several ranks together


class ActorRuntime(Protocol):
    """Starts and kills the fleet's actors. Its handles are used through `wire.actor.call`."""

    def start_controller(self) -> Any: ...

    def start_store(self) -> Any: ...

    def start_ranks(self, worker_id: int, ranks: RankActors) -> None:
        """Adds a worker's actors to `ranks`, so that a start that fails halfway can be undone."""

    def kill(self, actor: Any) -> None: ...

    def kill_ranks(self, ranks: RankActors) -> None: ...

    def free_resources(self) -> Mapping[str, float]:
        """Returns what the cluster has left, by Ray's names."""

    async def rank_leavers(self, controller_address: str) -> Sequence[int]:
        """Asks the controller which workers would be missed least. No answer is an empty list."""


class Shared:
    """Holds what the supervisor's parts have found out so far, beside the desired state."""

    def __init__(self, plan: FleetPlan, desired: DesiredState, runtime: ActorRuntime) -> None:
        self.plan = plan
        self.desired = desired
        self.runtime = runtime
        self.controller_address: str | None = None
        # With `--enable-expert-parallel`, the host and port at which worker 0 awaits the others.
        self.experts_address: tuple[str, int] | None = None
        self.runner_description = ""
        self.adapters: FleetAdapters | None = None  # set if LoRA is on
        self.has_loaded = asyncio.Event()  # set once any worker has loaded the model
        self.changed = asyncio.Event()  # see `announce`
        # The node of each rank, by worker. The list is empty while the worker waits for room.
        self.nodes: dict[int, list[str]] = {}
        self._first_spec: FleetSpec | None = None
        self._last_epoch = 0
        self._workers_up: set[int] = set()
        self._num_workers_lost = 0

    @property
    def spec(self) -> FleetSpec | None:
        """The spec that every worker must have. The first worker's counts before it is stored."""
        return self.desired.record.spec or self._first_spec

    @property
    def num_updates(self) -> int:
        """How often the fleet's weights have been updated."""
        return self.spec.num_updates if self.spec else 0

    @property
    def engine_options(self) -> EngineOptions:
        """The options with which a worker loads the fleet's present weights."""
        return self.desired.record.updated or EngineOptions.part_of(self.plan.options)

    @property
    def experts_meeting(self) -> ExpertsMeeting | None:
        """What the workers that share a model's experts must know of each other, if any do."""
        if self.experts_address is None:
            return None
        is_whole = len(self._workers_up) == self.plan.options.workers
        return ExpertsMeeting(*self.experts_address, self._num_workers_lost, is_whole)

    def note_worker_up(self, worker_id: int) -> None:
        """Notes that a worker has started, and is watched from now on."""
        self._workers_up.add(worker_id)
        self.announce()

    def note_worker_lost(self, worker_id: int) -> None:
        """Notes that a run of a worker has ended, whether or not it was up."""
        self._workers_up.discard(worker_id)
        self._num_workers_lost += 1
        self.nodes.pop(worker_id, None)
        self.announce()

    def options_for(self, spec: FleetSpec, model: str, revision: str | None) -> EngineOptions:
        """Returns the options with which a worker loads other weights, into the fleet's blocks."""
        dtype = spec.kv_dtype.partition("+")[0]
        changes = {
            "model": model,
            "revision": revision,
            "dtype": dtype,
            "speculative_config": _drafts_after_update(self.engine_options, spec),
        }
        return self.engine_options.model_copy(update=changes)

    async def admit(self, spec: FleetSpec) -> None:
        """Raises a `StartupError` unless a worker's spec is the fleet's. The first one fixes it."""
        expected = self.spec
        if expected is None:
            expected = self._first_spec = spec
        self.has_loaded.set()
        if differences := expected.differences(spec):
            raise StartupError(f"it does not match the fleet: its {', '.join(differences)}")
        # A worker that rounds in another way may join, but the fleet is then no longer exact.
        if expected.joined_by(spec) != expected:
            await self.desired.write_joined_spec(expected, spec)
            self.announce()

    def announce(self) -> None:
        """Wakes whoever waits for `changed`. Later waiters get a new event."""
        self.changed.set()
        self.changed = asyncio.Event()

    def move_controller(self, address: str | None) -> None:
        """Tells workers and gateways where the controller is, or that it is down."""
        self.controller_address = address
        self.announce()

    def new_epoch(self) -> int:
        """Returns the number of a worker's next run, which is higher than any before it."""
        self._last_epoch += 1
        return self._last_epoch

    def count_ranks_on(self, node_id: str) -> int:
        """Returns how many ranks, of all workers, share a machine's cores and memory."""
        num_own = sum(nodes.count(node_id) for nodes in self.nodes.values())
        return num_own + self.plan.num_other_ranks


def _drafts_after_update(options: EngineOptions, spec: FleetSpec) -> SpeculativeConfig | None:
    """Fixes whether blocks have room for an MTP head, which would otherwise follow the weights.

    New weights may lack the head that the fleet began with, or bring one. A worker that starts on
    them must still lay out its blocks as the running ones do.
    """
    asked = options.speculative_config
    if spec.head_digest == MTP_DIGEST:
        asked = asked or SpeculativeConfig(method="mtp")
        return asked.model_copy(update={"allow_missing_head": True})
    if asked is None and options.speculation != "off":
        return SpeculativeConfig(method="ngram")
    return asked
