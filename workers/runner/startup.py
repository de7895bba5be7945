"""What starting a runner works from, and what it finds out, on any device."""

import logging
import math
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace

from warmfleet.core.errors import RunnerBrokenError, StartupError
from warmfleet.core.options import EngineOptions
from warmfleet.core.spec import CacheGroups, FleetSpec, Numerics
from warmfleet.models import Checkpoint
from warmfleet.models.files import read_added_tokens
from warmfleet.models.heads.base import PredictionHead
from warmfleet.models.heads.weights import HeadWeights
from warmfleet.models.loading import IdentifiedModel
from warmfleet.models.lora_fitting import AdapterRoom
from warmfleet.models.shard import ExpertPeers, Shard
from warmfleet.workers.parallel.links import Links
from warmfleet.workers.runner.base import Runner, RunnerInfo
from warmfleet.workers.runner.machine import MachineShare
from warmfleet.workers.runner.memory import MemoryNeeds
from warmfleet.workers.runner.tower import Tower, TowerPlan

_log = logging.getLogger(__name__)

DEFAULT_BLOCK_SIZE = 16


@dataclass(frozen=True, slots=True)
class RankSetup:
    """All that a device needs to start one rank of a worker."""

    options: EngineOptions
    model: IdentifiedModel
    max_model_len: int
    share: MachineShare
    links: Links
    adapters: AdapterRoom | None = None
    expert_peers: ExpertPeers | None = None
    head: PredictionHead | None = None
    tower: TowerPlan | None = None  # on rank 0

    @property
    def checkpoint(self) -> Checkpoint:
        return self.model.checkpoint

    @property
    def shard(self) -> Shard:
        return Shard(self.links.rank, self.links.size)

    @property
    def host_cache_bytes(self) -> int:
        """This rank's part of `--host-cache-gb`."""
        return int(self.options.host_cache_gb * 2**30) // self.links.size

    def adapter_bytes(self, item_bytes: int) -> int:
        """Estimates the memory of this rank's LoRA slots."""
        config = self.shard.of(self.checkpoint.config)
        return self.adapters.num_bytes(config, item_bytes) if self.adapters else 0

    def head_weights(self) -> HeadWeights | None:
        """Returns this rank's part of the prediction head, if there is one."""
        return HeadWeights(self.head, self.shard, self.expert_peers) if self.head else None

    def agreed_spec(
        self,
        dtype: str,
        kv_layout: str,
        block_size: int,
        groups: CacheGroups,
        numerics: Numerics,
        head_bytes: int = 0,
    ) -> FleetSpec:
        """Returns the worker's spec, once all its ranks have found the same one."""
        spec = FleetSpec(
            model_fingerprint=self.model.fingerprint,
            kv_dtype=dtype,
            kv_layout=kv_layout,
            block_size=block_size,
            tensor_parallel_size=self.links.size,
            max_model_len=self.max_model_len,
            groups=groups,
            numerics=numerics,
            head_digest=self.head.digest if self.head and head_bytes else "",
            head_bytes=head_bytes,
        )
        spec = self.model.named_in(spec)
        for rank, fields in enumerate(self.links.share(asdict(spec))):
            theirs = FleetSpec.from_dict(fields)
            if differences := spec.differences(theirs):
                raise StartupError(
                    f"Rank {rank} does not match rank {self.links.rank}: its {differences[0]}."
                )
            spec = spec.joined_by(theirs)
        return spec


@dataclass(frozen=True, slots=True)
class Deviation:
    """How far a result is from its reference, how far rounding could take it, and where it is."""

    error: float
    limit: float
    place: str = ""

    @staticmethod
    def worst(deviations: Iterable["Deviation"]) -> "Deviation":
        """Returns the one that is largest for its limit. An error of NaN is worse than any."""

        def excess(each: Deviation) -> float:
            return math.inf if math.isnan(each.error) else each.error / each.limit

        return max(deviations, key=excess)


@dataclass(frozen=True, slots=True)
class Check:
    """The outcome of comparing one part with a plain reference."""

    name: str
    passed: bool | None  # None where the part is not there to check
    detail: str

    @classmethod
    def of(cls, name: str, deviation: Deviation) -> "Check":
        """Judges a deviation. An error of NaN fails, and a failure says where it is."""
        passed = deviation.error <= deviation.limit
        detail = f"error {deviation.error:.2g}, limit {deviation.limit:.2g}"
        if deviation.place and not passed:
            detail += f", at {deviation.place}"
        return cls(name, passed, detail)


class SelfCheck:
    """Runs a device's start-up checks, and warns of each fallback that they force.

    All ranks make each choice together, so each must call the same methods in the same order.
    """

    def __init__(self, links: Links, fatal: tuple[type[Exception], ...] = ()) -> None:
        """Takes in `fatal` the errors that no fallback would get past."""
        self.checks: list[Check] = []
        self._links = links
        self._fatal: tuple[type[Exception], ...] = (RunnerBrokenError, *fatal)

    def agree(self, is_true_here: bool) -> bool:
        """Says whether something is true on every rank."""
        return all(self._links.share(is_true_here))

    def allows(self, name: str, refusal: str | None) -> bool:
        """Says whether no rank has a reason against using a part, and records any reason."""
        refusal = self._first_objection(refusal)
        if refusal:
            self.checks.append(Check(name, None, refusal))
        return not refusal

    def passes(
        self,
        name: str,
        measure: Callable[[], Deviation],
        fallback: str,
        has_collectives: bool = False,
    ) -> bool:
        """Says whether a part is right on every rank, and warns of the `fallback` if it is not."""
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
        failure = self._first_objection(None if check.passed else check.detail)
        if failure:
            check = Check(name, False, failure)
            _log.warning("The start-up check of %s FAILED (%s), so %s.", name, failure, fallback)
        self._record(check)
        return not failure

    def proves(self, name: str, find_fault: Callable[[], str | None], fallback: str) -> bool:
        """Says whether no rank finds a fault in a part, and warns of the `fallback` if one does."""
        fault = self._first_objection(find_fault())
        if fault:
            _log.warning("The start-up check of %s FAILED (%s), so %s.", name, fault, fallback)
        self._record(Check(name, not fault, fault or "equal bit for bit"))
        return not fault

    def is_faster(self, measure: Callable[[], tuple[float, float]]) -> bool:
        """Says whether the part that has just passed speeds up every rank, and records that.

        `measure` gives a step's seconds with the part and without it.
        """
        try:
            with_s, without_s = measure()
            is_faster = with_s < without_s
            detail = f"a step takes {with_s * 1e3:.3g} ms with it and {without_s * 1e3:.3g} without"
        except self._fatal:
            raise
        except Exception as error:
            is_faster = False
            detail = f"it could not be timed ({_describe(error)})"
        is_faster = self.agree(is_faster)
        verdict = "used" if is_faster else "not used"
        check = self.checks[-1]
        self.checks[-1] = replace(check, detail=f"{check.detail}; {verdict}: {detail}")
        return is_faster

    def _record(self, check: Check) -> None:
        _log.debug("Checked %s: %s", check.name, check.detail, extra={"check": asdict(check)})
        self.checks.append(check)

    def _first_objection(self, objection: str | None) -> str | None:
        """Shares this rank's objection, and returns that of the first rank that has one."""
        return next(filter(None, self._links.share(objection)), None)


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


@dataclass(frozen=True, slots=True)
class Started:
    """A runner that is ready, with how it divided its memory and what its checks found."""

    runner: Runner
    memory: MemoryNeeds
    checks: tuple[Check, ...] = ()
    tower: Tower | None = None  # on rank 0, if the model reads images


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
