"""What the parts of one fleet share."""

import asyncio
from dataclasses import dataclass, field

from warmfleet.controller.supervisor.named_adapters import FleetAdapters
from warmfleet.core.errors import StartupError
from warmfleet.core.options import EngineOptions, FleetOptions
from warmfleet.core.spec import FleetSpec
from warmfleet.wire.channels import Credentials


@dataclass(frozen=True, slots=True)
class FleetPlan:
    """Fixed when the fleet is launched."""

    options: FleetOptions  # with the model's revision pinned
    cpus_per_rank: int  # as Ray counts them
    gpus_per_rank: int
    max_gpus: int | None = None  # set where the cluster cannot grow

    @property
    def is_embedded(self) -> bool:
        return self.max_gpus is not None

    def check_size(self, num_workers: int) -> None:
        wanted = num_workers * self.options.tensor_parallel_size * self.gpus_per_rank
        if self.max_gpus is not None and wanted > self.max_gpus:
            raise StartupError(
                f"The fleet needs {wanted} GPU{'s' * (wanted != 1)}, "
                f"but this machine has {self.max_gpus}."
            )


@dataclass(slots=True)
class Shared:
    """Changes while the fleet runs."""

    plan: FleetPlan
    credentials: Credentials
    controller_address: str | None = None
    spec: FleetSpec | None = None  # the first loaded worker's, until the weights are updated
    updated: EngineOptions | None = None  # which then load them
    runner_description: str = ""
    adapters: FleetAdapters | None = None  # with LoRA
    # The config and tokenizer of the first model, if that is a folder, which may be deleted.
    model_files: dict[str, bytes] = field(default_factory=dict)
    resolved: asyncio.Event = field(default_factory=asyncio.Event)
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    last_epoch: int = 0
    nodes: dict[int, list[str]] = field(default_factory=dict)  # each slot's ranks; [] while pending

    def announce(self) -> None:
        """Wakes those who wait for `changed` now."""
        self.changed.set()
        self.changed = asyncio.Event()

    def move_controller(self, address: str | None) -> None:
        self.controller_address = address
        self.announce()

    def admit(self, spec: FleetSpec) -> None:
        self.spec = self.spec or spec
        self.resolved.set()
        if differences := self.spec.differences(spec):
            raise StartupError(f"it does not match the fleet: its {', '.join(differences)}")

    def options_for(self, spec: FleetSpec, model: str, revision: str | None) -> EngineOptions:
        """With which a worker loads other weights."""
        changes = {"model": model, "revision": revision, "dtype": spec.kv_dtype.partition("+")[0]}
        return self.engine_options.model_copy(update=changes)

    @property
    def engine_options(self) -> EngineOptions:
        """For a worker that starts now."""
        return self.updated or EngineOptions.part_of(self.plan.options)

    @property
    def num_updates(self) -> int:
        return self.spec.num_updates if self.spec else 0

    def count_ranks_on(self, node_id: str) -> int:
        return sum(nodes.count(node_id) for nodes in self.nodes.values())
