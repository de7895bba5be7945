"""The ranks of a tensor-parallel worker: rank 0 sends each plan, and all of them run it."""

import contextlib
from collections.abc import Callable, Iterator

from warmfleet.core.arrays import BlockIds, Bytes
from warmfleet.workers.runner.base import Runner, RunnerInfo
from warmfleet.workers.runner.links import Links, RankLostError
from warmfleet.workers.runner.plan import StepPlan, StepResult
from warmfleet.workers.runner.plan_codec import decode_plan, encode_plan

_GOODBYE = b""


class _Rank:
    def __init__(self, local: Runner, links: Links, leave_collectives: Callable[[], None]) -> None:
        self._local, self._links, self._leave_collectives = local, links, leave_collectives

    @property
    def info(self) -> RunnerInfo:
        return self._local.info

    def read_blocks(self, block_ids: BlockIds, out: Bytes) -> None:
        self._local.read_blocks(block_ids, out)

    def write_blocks(self, block_ids: BlockIds, data: Bytes) -> None:
        self._local.write_blocks(block_ids, data)

    def set_num_threads(self, num_threads: int) -> None:
        self._local.set_num_threads(num_threads)

    @contextlib.contextmanager
    def _in_step(self) -> Iterator[None]:
        """A failure leaves the ranks at different collectives, so it ends the group."""
        try:
            yield
        except BaseException as error:
            self._leave()
            if isinstance(error, RankLostError) or not isinstance(error, Exception):
                raise
            raise RankLostError(
                f"A step failed on rank {self._links.rank}, which ends its worker: {error}"
            ) from error

    def _leave(self) -> None:
        self._links.close()
        self._leave_collectives()


class Leader(_Rank):
    def run(self, plan: StepPlan) -> StepResult:
        with self._in_step():
            self._links.send(encode_plan(plan))
            return self._local.run(plan)

    def close(self) -> None:
        """Makes `follow` return on the other ranks. No step may be running."""
        self._links.close(_GOODBYE)
        self._leave_collectives()


class Follower(_Rank):
    def run(self, plan: StepPlan) -> StepResult:
        raise AssertionError("Only rank 0 plans steps.")

    def follow(self) -> None:
        """Runs rank 0's plans until it closes. Raises `RankLostError` when any rank dies."""
        with self._in_step():
            while (message := self._links.receive()) != _GOODBYE:
                self._local.run(decode_plan(message))
        self._leave()
