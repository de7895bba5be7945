"""What starting a runner works from, and what it finds out, on any device."""

import logging
import math
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace

from warmfleet.core.errors import StartupError
from warmfleet.core.options import EngineOptions
from warmfleet.core.spec import FULL_ONLY, CacheGroups, FleetSpec
from warmfleet.models import Checkpoint
from warmfleet.models.files import read_added_tokens
from warmfleet.models.loading import IdentifiedModel
from warmfleet.models.lora_fitting import AdapterRoom
from warmfleet.models.shard import Shard
from warmfleet.workers.parallel.links import Links
from warmfleet.workers.runner.base import Runner, RunnerBrokenError, RunnerInfo
from warmfleet.workers.runner.machine import MachineShare
from warmfleet.workers.runner.memory import MemoryNeeds

_log = logging.getLogger(__name__)

DEFAULT_BLOCK_SIZE = 16


@dataclass(frozen=True, slots=True)
class RankSetup:
    options: EngineOptions
    model: IdentifiedModel
    max_model_len: int
    share: MachineShare
    links: Links
    adapters: AdapterRoom | None = None

    @property
    def checkpoint(self) -> Checkpoint:
        return self.model.checkpoint

    @property
    def shard(self) -> Shard:
        return Shard(self.links.rank, self.links.size)

    @property
    def host_cache_bytes(self) -> int:
        """This rank's part."""
        return int(self.options.host_cache_gb * 2**30) // self.links.size

    def adapter_bytes(self, item_bytes: int) -> int:
        config = self.shard.of(self.checkpoint.config)
        return self.adapters.num_bytes(config, item_bytes) if self.adapters else 0

    def agreed_spec(
        self, dtype: str, kv_layout: str, block_size: int, groups: CacheGroups = FULL_ONLY
    ) -> FleetSpec:
        sizes = block_size, self.links.size, self.max_model_len
        spec = FleetSpec(self.model.fingerprint, dtype, kv_layout, *sizes, groups)
        spec = self.model.named_in(spec)
        for rank, fields in enumerate(self.links.share(asdict(spec))):
            theirs = FleetSpec.from_dict(fields)
            if differences := spec.differences(theirs):
                raise StartupError(
                    f"Rank {rank} does not match rank {self.links.rank}: its {differences[0]}."
                )
        return spec


@dataclass(frozen=True, slots=True)
class Deviation:
    """How far a result is from its reference, how far rounding could take it, and where it is."""

    error: float
    limit: float
    place: str = ""

    @staticmethod
    def worst(deviations: Iterable["Deviation"]) -> "Deviation":
        def excess(each: Deviation) -> float:
            return math.inf if math.isnan(each.error) else each.error / each.limit

        return max(deviations, key=excess)


@dataclass(frozen=True, slots=True)
class Check:
    """One part compared with a plain reference."""

    name: str
    passed: bool | None  # None where the part is not there to check
    detail: str

    @classmethod
    def of(cls, name: str, deviation: Deviation) -> "Check":
        """An error of NaN fails. A failure says where it is."""
        passed = deviation.error <= deviation.limit
        detail = f"error {deviation.error:.2g}, limit {deviation.limit:.2g}"
        if deviation.place and not passed:
            detail += f", at {deviation.place}"
        return cls(name, passed, detail)


class SelfCheck:
    """Falls back loudly from what is wrong. All ranks make each choice together."""

    def __init__(self, links: Links, fatal: tuple[type[Exception], ...] = ()) -> None:
        """No fallback would get past the errors `fatal`."""
        self.checks: list[Check] = []
        self._links = links
        self._fatal: tuple[type[Exception], ...] = (RunnerBrokenError, *fatal)

    def agree(self, is_true_here: bool) -> bool:
        return all(self._links.share(is_true_here))

    def allows(self, name: str, refusal: str | None) -> bool:
        if refusal := self._first_objection(refusal):
            self.checks.append(Check(name, None, refusal))
        return not refusal

    def passes(
        self,
        name: str,
        measure: Callable[[], Deviation],
        fallback: str,
        has_collectives: bool = False,
    ) -> bool:
        try:
            check = Check.of(name, measure())
        except self._fatal:
            raise
        except Exception as error:  # A kernel library can raise anything.
            check = Check(name, False, _describe(error))
            if has_collectives and self._links.size > 1:  # The other ranks may be waiting in one.
                raise StartupError(
                    f"The check of {name} failed on rank {self._links.rank}: {check.detail}"
                ) from error
        if failure := self._first_objection(None if check.passed else check.detail):
            check = Check(name, False, failure)
            _log.warning("The start-up check of %s FAILED (%s), so %s.", name, failure, fallback)
        _log.debug("Checked %s: %s", name, check.detail, extra={"check": asdict(check)})
        self.checks.append(check)
        return not failure

    def is_faster(self, measure: Callable[[], tuple[float, float]]) -> bool:
        """Of what has just passed. `measure` gives a step's seconds with it and without."""
        try:
            with_s, without_s = measure()
            is_faster = with_s < without_s
            detail = f"a step takes {with_s * 1e3:.3g} ms with it and {without_s * 1e3:.3g} without"
        except self._fatal:
            raise
        except Exception as error:
            is_faster, detail = False, f"it could not be timed ({_describe(error)})"
        is_faster, check = self.agree(is_faster), self.checks.pop()
        detail = f"{check.detail}; {'used' if is_faster else 'not used'}: {detail}"
        self.checks.append(replace(check, detail=detail))
        return is_faster

    def _first_objection(self, objection: str | None) -> str | None:
        return next(filter(None, self._links.share(objection)), None)


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


@dataclass(frozen=True, slots=True)
class Started:
    runner: Runner
    memory: MemoryNeeds
    checks: tuple[Check, ...] = ()


# Completes what a started worker tells its fleet about the adapters that it can take.


def with_adapter_limits(info: RunnerInfo, setup: RankSetup, spare_bytes: int) -> RunnerInfo:
    """Adds the memory that adapters' saved tensors may take, and the served tokenizer's tokens.

    No memory is set aside for those tensors, so a fleet without any keeps its whole pool. They get
    `spare_bytes`, which the pool has left on this rank. All ranks must call this.
    """
    if info.adapters is None:
        return info
    checkpoint = setup.checkpoint
    room = replace(
        info.adapters,
        spare_bytes=max(0, min(setup.links.share(spare_bytes))),
        added_tokens=read_added_tokens(checkpoint.name, checkpoint.folder),
    )
    return replace(info, adapters=room)
