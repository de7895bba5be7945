"""What starting a runner works from, and what it finds out, on any device."""

from collections.abc import Callable
from dataclasses import asdict, dataclass

from warmfleet.checkpoint import Checkpoint
from warmfleet.core.errors import StartupError
from warmfleet.core.options import EngineOptions
from warmfleet.core.spec import FleetSpec
from warmfleet.workers.models.shard import Shard
from warmfleet.workers.parallel.links import Links
from warmfleet.workers.runner.base import Runner
from warmfleet.workers.runner.machine import MachineShare
from warmfleet.workers.runner.memory import MemoryNeeds


@dataclass(frozen=True, slots=True)
class RankSetup:
    options: EngineOptions
    checkpoint: Checkpoint
    fingerprint: str
    max_model_len: int
    share: MachineShare
    links: Links

    @property
    def shard(self) -> Shard:
        return Shard(self.links.rank, self.links.size)

    @property
    def host_cache_bytes(self) -> int:
        """This rank's part."""
        return int(self.options.host_cache_gb * 2**30) // self.links.size

    def agreed_spec(self, dtype: str, kv_layout: str, block_size: int) -> FleetSpec:
        size = self.links.size
        spec = FleetSpec(self.fingerprint, dtype, kv_layout, block_size, size, self.max_model_len)
        for rank, fields in enumerate(self.links.share(asdict(spec))):
            if differences := spec.differences(FleetSpec(**fields)):
                raise StartupError(
                    f"Rank {rank} does not match rank {self.links.rank}: its {differences[0]}."
                )
        return spec


@dataclass(frozen=True, slots=True)
class Check:
    """One part compared with a plain reference."""

    name: str
    passed: bool | None  # None where the part is not there to check
    detail: str

    @classmethod
    def of(cls, name: str, error: float, tolerance: float) -> "Check":
        """An error of NaN fails."""
        return cls(name, error <= tolerance, f"error {error:.2g}, limit {tolerance:.2g}")


@dataclass(frozen=True, slots=True)
class Started:
    runner: Runner
    memory: MemoryNeeds
    checks: tuple[Check, ...] = ()
    leave_collectives: Callable[[], None] = lambda: None
