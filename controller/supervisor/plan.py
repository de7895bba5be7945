"""What a supervisor is given at launch, and what it tells gateways and commands in return."""

from dataclasses import dataclass

from warmfleet.core.errors import StartupError
from warmfleet.core.options import FleetOptions
from warmfleet.core.ownership import ForgottenCounts
from warmfleet.core.spec import FleetSpec
from warmfleet.wire.lora import AdapterInfo
from warmfleet.wire.status import FleetStatus


@dataclass(frozen=True, slots=True)
class FleetPlan:
    """Holds what is fixed when a fleet is launched: its options, and the resources of a rank."""

    options: FleetOptions  # with the model's revision pinned
    cpus_per_rank: int  # as Ray counts them
    gpus_per_rank: int
    max_gpus: int | None = None  # set where the cluster cannot grow
    num_other_ranks: int = 0  # of other models' fleets, on the one machine of an embedded cluster

    @property
    def is_embedded(self) -> bool:
        """Whether the fleet runs on a Ray cluster of its own, on this machine alone."""
        return self.max_gpus is not None

    @property
    def rank_resources(self) -> dict[str, float]:
        """What one rank reserves, by Ray's names. It is empty for an embedded fleet on CPUs."""
        amounts = {"CPU": self.cpus_per_rank, "GPU": self.gpus_per_rank}
        return {kind: amount for kind, amount in amounts.items() if amount}

    def check_size(self, num_workers: int) -> None:
        """Raises a `StartupError` if the cluster can never have GPUs for so many workers."""
        needed = num_workers * self.options.tensor_parallel_size * self.gpus_per_rank
        if self.max_gpus is not None and needed > self.max_gpus:
            noun = "GPU" if needed == 1 else "GPUs"
            raise StartupError(
                f"The fleet needs {needed} {noun}, but this machine has {self.max_gpus}."
            )


@dataclass(frozen=True, slots=True)
class Addresses:
    """Says where a gateway listens. The supervisor also knows a gateway by it."""

    grpc: str
    http: str
    node: str
    process: int = 0  # tells apart gateway processes that share the ports

    def __str__(self) -> str:
        return f"gRPC {self.grpc}, HTTP {self.http}"


@dataclass(frozen=True, slots=True)
class Forgotten:
    """Says up to which order a gateway has forgotten, and what it last deleted."""

    number: int
    counts: ForgottenCounts


@dataclass(frozen=True, slots=True)
class FleetView:
    """Holds what the supervisor knows. Only the controller has the workers' load and the index."""

    status: FleetStatus
    spec: FleetSpec | None  # None until the first worker has loaded
    runner_description: str
    controller_address: str | None
    gateways: tuple[Addresses, ...]
    startup_failure: str | None  # the first failure before all parts were ever ready
    stopping: bool
    # Not 0 while the weights change. A gateway then holds new requests back, and returns this
    # number to the supervisor once its running ones have ended.
    hold: int = 0
    adapters: tuple[AdapterInfo, ...] = ()
    last_forget: int = 0  # the number of the latest order to forget

    @property
    def news(self) -> tuple[object, ...]:
        """The fields whose change a gateway has to hear of at once."""
        return (
            self.controller_address,
            self.stopping,
            self.spec,
            self.hold,
            self.adapters,
            self.last_forget,
        )
