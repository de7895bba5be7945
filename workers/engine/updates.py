"""Brings new weights to one rank, in two parts. Only the first is slow, or can be refused."""

from collections.abc import Callable

from warmfleet.core.options import EngineOptions
from warmfleet.core.spec import FleetSpec
from warmfleet.models import Checkpoint, open_checkpoint
from warmfleet.models.loading import reading_update
from warmfleet.workers.kv.disk import RankDisk
from warmfleet.workers.runner.base import Runner
from warmfleet.workers.runner.tower import Tower


class WeightSwap:
    """Stages new weights beside the steps, and later swaps them in. Both calls block."""

    def __init__(
        self,
        runner: Runner,
        options: EngineOptions,
        disk: RankDisk | None,
        tower: Tower | None = None,
    ) -> None:
        self._runner = runner
        self._tower = tower
        self._options = options
        self._disk = disk
        self._staged: tuple[list[Callable[[], None]], FleetSpec] | None = None

    def stage(
        self, served: Checkpoint, model: str, revision: str | None
    ) -> tuple[FleetSpec, str | None]:
        """Loads new weights into host memory while steps go on. Returns their spec and commit."""
        self.discard()
        options = self._options
        new = open_checkpoint(
            model, revision, options.model_impl, options.download_dir, runner=options.runner
        )
        with reading_update(served, new) as named:
            swaps = [self._runner.stage_weights(named.checkpoint)]
            if self._tower is not None:
                swaps.append(self._tower.stage_weights(named.checkpoint))
        spec = named.named_in(self._runner.info.spec)
        self._staged = swaps, spec
        return spec, new.revision

    def swap(self) -> None:
        """Puts the staged weights in place. Call it after `Engine.expect_weights`, so that no step
        which counts is running.
        """
        assert self._staged is not None
        swaps, spec = self._staged
        self._staged = None
        for swap in swaps:
            swap()
        if self._disk is not None:
            self._disk.switch_to(spec)

    def discard(self) -> None:
        """Frees the staged weights, if there are any."""
        self._staged = None
