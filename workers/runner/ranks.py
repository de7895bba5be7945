"""The runners of a tensor-parallel worker: rank 0 posts each step, and all ranks run it."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from warmfleet.models import Checkpoint
from warmfleet.models.lora import Adapter, pack_adapter, unpack_adapter
from warmfleet.workers.parallel.commands import RankCommands
from warmfleet.workers.parallel.links import Links, RankLostError
from warmfleet.workers.runner.base import BlockMemory, Launch, Runner, RunnerInfo
from warmfleet.workers.runner.plan import NO_RULES, LogitRules, StepPlan, StepResult


class ParallelRunner:
    """Wraps the runner of one rank's shard, and passes on the calls that concern only this rank."""

    def __init__(self, local: Runner, links: Links) -> None:
        self.commands = RankCommands(links)
        self._local = local
        self._links = links

    @property
    def info(self) -> RunnerInfo:
        return self._local.info

    @property
    def blocks(self) -> BlockMemory:
        return self._local.blocks

    def stage_weights(self, checkpoint: Checkpoint) -> Callable[[], None]:
        """Loads this rank's shard of new weights. Returns the call that swaps them in."""
        return self._local.stage_weights(checkpoint)

    def set_num_threads(self, num_threads: int) -> None:
        """Sets the threads of this rank's next steps."""
        self._local.set_num_threads(num_threads)

    def _in_step(self) -> contextlib.AbstractContextManager[None]:
        """Returns what surrounds each part of a step, in which the ranks wait for each other."""
        return self._ending_on_failure()

    @contextlib.contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        """Ends the group on any failure, which leaves the ranks at different collectives."""
        try:
            yield
        except BaseException as error:
            self._links.close()
            if isinstance(error, RankLostError) or not isinstance(error, Exception):
                raise
            raise RankLostError(
                f"A step failed on rank {self._links.rank}, which ends its worker: {error}"
            ) from error


class Leader(ParallelRunner):
    """Runs rank 0. To the engine it is one runner, whose calls reach every rank."""

    def launch(self, plan: StepPlan) -> Launch:
        """Starts the step on every rank."""
        with self._in_step():
            self.commands.post(_FollowerSteps.run_step, plan)
            return _LeaderLaunch(self._local.launch(plan), self._in_step)

    def load_adapter(self, lora_slot: int, adapter: Adapter) -> None:
        """Puts the adapter into this LoRA slot on every rank, before the next step."""
        with self._in_step():
            self.commands.post(_FollowerSteps.load_adapter, lora_slot, pack_adapter(adapter))
            self._local.load_adapter(lora_slot, adapter)

    def close(self) -> None:
        """Makes `follow` return on the other ranks. No step may be running."""
        self.commands.dismiss()


@dataclass(frozen=True, slots=True)
class _LeaderLaunch:
    """Wraps rank 0's own launch, so that a failure late in the step ends the group too."""

    local: Launch
    in_step: Callable[[], contextlib.AbstractContextManager[None]]

    def sample(self, rules: LogitRules) -> None:
        with self.in_step():
            self.local.sample(rules)

    def result(self) -> StepResult:
        with self.in_step():
            return self.local.result()


class Follower(ParallelRunner):
    """Runs any rank but 0. It has no engine, and does what rank 0 posts."""

    def launch(self, plan: StepPlan) -> Launch:
        raise AssertionError("Only rank 0 plans steps.")

    def load_adapter(self, lora_slot: int, adapter: Adapter) -> None:
        raise AssertionError("Only rank 0 fills LoRA slots.")

    def follow(self) -> None:
        """Runs rank 0's steps until it closes. Raises `RankLostError` when any rank dies."""
        with self._in_step():
            self.commands.run_posted(_FollowerSteps(self._local))
        self._links.close()


class _FollowerSteps:
    """Carries out the commands that rank 0 posts."""

    def __init__(self, local: Runner) -> None:
        self._local = local
        self._previous: Launch | None = None

    def run_step(self, plan: StepPlan) -> None:
        """Runs this rank's shard of a step."""
        launch = self._local.launch(plan)
        launch.sample(NO_RULES)  # This only hands the logits to rank 0, which has the rules.
        # Wait for the step before and not for this one, so that steps overlap as on rank 0.
        if self._previous is not None:
            self._previous.result()
        self._previous = launch

    def load_adapter(self, lora_slot: int, packed: bytes) -> None:
        """Puts this rank's shard of an adapter into a LoRA slot."""
        # In a bytearray its arrays are writable, which torch wants of any array that it wraps.
        self._local.load_adapter(lora_slot, unpack_adapter(bytearray(packed)))
