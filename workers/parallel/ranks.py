"""The ranks of a tensor-parallel worker: rank 0 sends each plan, and all of them run it."""

import contextlib
import dataclasses
import json
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from warmfleet.models import Checkpoint
from warmfleet.models.lora import Adapter, pack_adapter, unpack_adapter
from warmfleet.workers.parallel.links import Links, RankLostError
from warmfleet.workers.runner.base import BlockMemory, Launch, Runner, RunnerInfo
from warmfleet.workers.runner.plan import (
    NO_RULES,
    LogitRules,
    SamplingPlan,
    ScoringPlan,
    StatePlan,
    StepPlan,
    StepResult,
    WindowPlan,
)

_GOODBYE = b""
_ADAPTER = b"adapter"  # and a slot. Its content is the next message. No plan is so short.


class _Rank:
    def __init__(self, local: Runner, links: Links) -> None:
        self._local, self._links = local, links

    @property
    def info(self) -> RunnerInfo:
        return self._local.info

    @property
    def blocks(self) -> BlockMemory:
        return self._local.blocks

    def stage_weights(self, checkpoint: Checkpoint) -> Callable[[], None]:
        return self._local.stage_weights(checkpoint)

    def set_num_threads(self, num_threads: int) -> None:
        self._local.set_num_threads(num_threads)

    @contextlib.contextmanager
    def _in_step(self) -> Iterator[None]:
        """A failure leaves the ranks at different collectives, so it ends the group."""
        try:
            yield
        except BaseException as error:
            self._links.close()
            if isinstance(error, RankLostError) or not isinstance(error, Exception):
                raise
            raise RankLostError(
                f"A step failed on rank {self._links.rank}, which ends its worker: {error}"
            ) from error


class Leader(_Rank):
    def launch(self, plan: StepPlan) -> Launch:
        with self._in_step():
            self._links.send(encode_plan(plan))
            return _LeaderLaunch(self._local.launch(plan), self._in_step)

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        with self._in_step():
            self._links.send(_ADAPTER + slot.to_bytes(4))
            self._links.send(pack_adapter(adapter))
            self._local.load_adapter(slot, adapter)

    def close(self) -> None:
        """Makes `follow` return on the other ranks. No step may be running."""
        self._links.close(_GOODBYE)


@dataclasses.dataclass(frozen=True, slots=True)
class _LeaderLaunch:
    local: Launch
    in_step: Callable[[], contextlib.AbstractContextManager[None]]

    def sample(self, rules: LogitRules) -> None:
        with self.in_step():
            self.local.sample(rules)

    def result(self) -> StepResult:
        with self.in_step():
            return self.local.result()


class Follower(_Rank):
    def launch(self, plan: StepPlan) -> Launch:
        raise AssertionError("Only rank 0 plans steps.")

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        raise AssertionError("Only rank 0 fills slots.")

    def follow(self) -> None:
        """Runs rank 0's plans until it closes. Raises `RankLostError` when any rank dies."""
        earlier = None
        with self._in_step():
            while (message := self._links.receive()) != _GOODBYE:
                if len(message) == len(_ADAPTER) + 4:
                    adapter = unpack_adapter(self._links.receive())
                    self._local.load_adapter(int.from_bytes(message[-4:]), adapter)
                    continue
                launch = self._local.launch(decode_plan(message))
                launch.sample(NO_RULES)  # It only hands its logits to rank 0, which has the rules.
                if earlier is not None:
                    earlier.result()
                earlier = launch
        self._links.close()


_PARTS = {
    "windows": WindowPlan,
    "states": StatePlan,
    "sampling": SamplingPlan,
    "scoring": ScoringPlan,
}
_ALIGNMENT = 8


def encode_plan(plan: StepPlan) -> bytes:
    """The arrays as they are, then a JSON outline."""
    data = bytearray()

    def outline(value: Any) -> Any:
        if dataclasses.is_dataclass(value):
            return {f.name: outline(getattr(value, f.name)) for f in dataclasses.fields(value)}
        if not isinstance(value, np.ndarray):
            return None if value is None else int(value)
        offset = len(data)
        data.extend(value.tobytes() + bytes(-value.nbytes % _ALIGNMENT))
        return [value.dtype.str, value.shape, offset]

    text = json.dumps(outline(plan)).encode()
    return b"".join([data, text, len(text).to_bytes(4, "little")])


def decode_plan(message: bytearray) -> StepPlan:
    """The arrays are writable views of `message`."""

    def build(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _PARTS.get(name, StepPlan)(**{k: build(k, v) for k, v in value.items()})
        if not isinstance(value, list):
            return value
        dtype, shape, offset = value
        return np.frombuffer(message, dtype, math.prod(shape), offset).reshape(shape)

    length = int.from_bytes(message[-4:], "little")
    plan: StepPlan = build("", json.loads(message[-4 - length : -4]))
    return plan
