"""Runs several adapters and none in one step of a runner, and compares each with PEFT."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from support.adapters import peft_logprobs
from support.stepping import (
    plan_of,
    random_prompts,
    reference_logprobs,
    small_options,
    tables_for,
)
from support.torch_runners import plain_runner
from warmfleet.models.lora import read_adapter
from warmfleet.models.lora_fitting import AdapterRoom
from warmfleet.workers.parallel.links import RankGroup
from warmfleet.workers.runner.base import run_step
from warmfleet.workers.runner.plan import NO_ADAPTER, ScoringPlan
from warmfleet.workers.start.build import MachineShare, build_runner

ROOM = AdapterRoom(num_slots=3, max_rank=20)
PROMPTS = random_prompts(19, 4, 7, 2)


def on_cpu(folder, ranks=None, **changes):
    changes = {"device": "cpu", "num_blocks": 256, "enable_lora": True} | changes
    changes |= {"max_loras": ROOM.num_slots, "max_lora_rank": ROOM.max_rank}
    share = MachineShare(2, 1) if ranks else MachineShare()
    return build_runner(small_options(folder, **changes), share, ranks)


def in_torch(folder):
    return plain_runner(folder, adapters=ROOM)


def load(runner, slot, folder):
    adapter = read_adapter(folder, ROOM.max_rank)
    runner.info.adapters.check(adapter)
    runner.load_adapter(slot, adapter)


def assert_like_peft(runner, base, first, second=None, tolerance=1e-3):
    """A step of prefill that wants every other row, and then one of decoding."""
    second = second or first
    load(runner, 2, first)
    load(runner, 0, second)
    slots, tables = np.array([2, NO_ADAPTER, 0, 2], np.int32), tables_for(runner.info, PROMPTS, 0)
    expected = [
        peft_logprobs(folder, prompt) if folder else reference_logprobs(base, prompt)
        for folder, prompt in zip([first, None, second, first], PROMPTS, strict=True)
    ]
    unchanged = reference_logprobs(base, PROMPTS[0])
    assert np.abs(expected[0] - unchanged).mean() > 2 * tolerance
    steps = [
        ([each[:-1] for each in PROMPTS], [0] * 4, np.concatenate([e[:-1] for e in expected])),
        (PROMPTS, [len(each) - 1 for each in PROMPTS], np.stack([e[-1] for e in expected])),
    ]
    for stride, (sequences, starts, logprobs) in zip((2, 1), steps, strict=True):
        rows = np.arange(0, len(logprobs), stride, np.int32)
        best = logprobs[rows].argmax(1).astype(np.int32)
        plan = plan_of(runner.info, sequences, starts, tables)
        plan = replace(plan, adapters=slots, scoring=ScoringPlan(rows, best, 1))
        found = run_step(runner, plan).scores
        np.testing.assert_allclose(found.chosen, logprobs[rows, best], atol=tolerance)
        assert tolerance > 1e-3 or found.top_ids[:, 0].tolist() == best.tolist()


@contextlib.contextmanager
def on_two_ranks(base, **options):
    """Yields rank 0's runner, while rank 1 follows it on a thread. Both must end without error."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        groups = [RankGroup(rank, 2, *probe.getsockname()) for rank in range(2)]
    with ThreadPoolExecutor(2) as threads:
        leader, follower = threads.map(
            lambda group: on_cpu(base, group, tensor_parallel_size=2, **options), groups
        )
        following = threads.submit(follower.follow)
        try:
            yield leader
        finally:
            leader.close()
        following.result(30)
