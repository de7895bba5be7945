"""Workers that share a model's experts give what one worker gives, whatever the others do."""

import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

from support.families import FAMILIES, family_folder
from support.gpu_doubles import pretend_gpu
from support.served import eventually
from support.stepping import generate, random_prompts, score_in_chunks, small_options
from warmfleet.core.errors import ConfigError, ModelError, RunnerBrokenError
from warmfleet.core.options import FleetOptions
from warmfleet.models import open_checkpoint
from warmfleet.models.shard import check_expert_parallel
from warmfleet.workers.gpu.launch import Launcher
from warmfleet.workers.parallel.collectives import Collectives
from warmfleet.workers.parallel.experts import ExpertExchange
from warmfleet.workers.parallel.links import ExpertsMeeting, RankGroup
from warmfleet.workers.runner.machine import MachineShare
from warmfleet.workers.start.build import build_runner, start_runner

HOST = "127.0.0.1"
PROMPTS = random_prompts(2, 17, 60)
MIXTRAL = "mixtral"  # with 5 experts, which divide evenly among neither 2 nor 4


class Workers(contextlib.ExitStack):
    """The runners of a fleet's workers, each with the thread that serves while it is idle."""

    def __init__(self, family, size, **options):
        super().__init__()
        self._options = small_options(family_folder(family), **{"device": "cpu"} | options)
        self._size = size
        with socket.create_server((HOST, 0)) as probe:
            self._port = probe.getsockname()[1]
        self.threads = self.enter_context(ThreadPoolExecutor(4 * size))
        self.runners, self.exchanges, self.memory = {}, {}, {}

    def __enter__(self):
        for rank in range(self._size):
            self.start(rank)
        return self

    def start(self, rank):
        exchange = ExpertExchange(RankGroup(rank, self._size, HOST, 0, secret="secret"))
        started = start_runner(self._options, MachineShare(self._size, 1), None, exchange)
        exchange.meet_at(ExpertsMeeting(HOST, self._port))
        self.callback(self.threads.submit(exchange.serve_while_idle).result, 60)
        self.callback(exchange.close)
        self.runners[rank], self.exchanges[rank] = started.runner, exchange
        self.memory[rank] = started.memory

    def alone(self):
        return build_runner(self._options)


def assert_same_bits(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_busy_and_idle_workers_give_the_bits_of_one(size):
    with Workers(MIXTRAL, size, dtype="bfloat16") as workers:
        alone = workers.alone()
        for runner in workers.runners.values():  # one at a time, while the others are idle
            assert_same_bits(generate(runner, PROMPTS, 4), generate(alone, PROMPTS, 4))

        # Each has steps of other sizes, and a different number of them.
        chunks = {rank: (1 + 9 * rank, 3) for rank in workers.runners}
        scoring = [
            workers.threads.submit(score_in_chunks, workers.runners[rank], PROMPTS, sizes)
            for rank, sizes in chunks.items()
        ]
        expected = score_in_chunks(alone, PROMPTS, (60,))
        assert [each.result(60) for each in scoring] == [expected] * size


@pytest.mark.slow
def test_every_family_with_experts_gives_the_bits_of_one():
    def has_experts(family):
        return any(layer.experts for layer in open_checkpoint(family_folder(family)).config.layers)

    families = list(filter(has_experts, FAMILIES))
    assert len(families) > 5
    for family in families:
        with Workers(family, 2, num_blocks=400) as workers:
            found = score_in_chunks(workers.runners[1], PROMPTS, (19, 1))
            assert found == score_in_chunks(workers.alone(), PROMPTS, (60,)), family


def test_a_worker_plans_for_only_its_own_experts():
    with Workers(MIXTRAL, 2) as halves, Workers(MIXTRAL, 4) as quarters:
        whole = start_runner(small_options(family_folder(MIXTRAL)), MachineShare(), None).memory
        saved = [whole.weight_bytes - each.memory[0].weight_bytes for each in (halves, quarters)]
    assert saved[0] > 0
    assert saved[1] == pytest.approx(1.5 * saved[0], rel=0.01)


def test_rows_that_crowd_one_worker_travel_in_turns(monkeypatch):
    sizes = []
    all_to_all = Collectives.all_to_all

    def counted(self, rows, num_sent, num_received):
        sizes.append(sum(num_received))
        return all_to_all(self, rows, num_sent, num_received)

    monkeypatch.setattr(Collectives, "all_to_all", counted)
    prompts = [[7] * 33]  # Equal tokens choose the same two experts, at least in the first layer.
    with Workers(MIXTRAL, 4, max_num_batched_tokens=32) as workers:
        expected = score_in_chunks(workers.alone(), prompts, (32,))
        # All four wait at the first layer until the last of them has come.
        with contextlib.ExitStack() as late:
            late.enter_context(workers.exchanges[0].in_step())
            others = [workers.runners[rank] for rank in (1, 2, 3)]
            scoring = [
                workers.threads.submit(score_in_chunks, each, prompts, (32,)) for each in others
            ]
            wait(scoring, timeout=0.3)
            assert score_in_chunks(workers.runners[0], prompts, (32,)) == expected
        assert [each.result(60) for each in scoring] == [expected] * 3
    assert max(sizes) <= 2 * 32 + 4


@pytest.mark.parametrize(("size", "victim"), [(2, 1), pytest.param(4, 0, marks=pytest.mark.slow)])
def test_a_step_waits_for_the_replacement_of_a_worker_that_has_left(size, victim):
    with Workers(MIXTRAL, size) as workers:
        survivor = 1 - victim
        expected = generate(workers.alone(), PROMPTS, 4)
        assert_same_bits(generate(workers.runners[survivor], PROMPTS, 4), expected)

        waits = []
        workers.exchanges[survivor].on_waiting = lambda: waits.append(1)
        workers.exchanges[victim].close()
        answer = workers.threads.submit(generate, workers.runners[survivor], PROMPTS, 4)
        eventually(lambda: waits)
        assert not answer.done()
        with pytest.raises(RunnerBrokenError, match="has left"):
            generate(workers.runners[victim], PROMPTS, 1)

        workers.start(victim)
        assert_same_bits(answer.result(60), expected)


@pytest.mark.slow
def test_the_gpus_kernels_take_other_workers_rows(monkeypatch):
    expected = generate(
        build_runner(small_options(family_folder(MIXTRAL), device="cpu")), PROMPTS, 2
    )
    pretend_gpu(monkeypatch)
    one_at_a_time, launch = threading.Lock(), Launcher.__call__

    def launch_alone(*arguments, **options):  # Triton's interpreter keeps global state.
        with one_at_a_time:
            launch(*arguments, **options)

    monkeypatch.setattr(Launcher, "__call__", launch_alone)
    with Workers(MIXTRAL, 2, device="cuda", max_num_seqs=4, max_num_batched_tokens=96) as workers:
        assert "plain torch" not in workers.runners[1].info.description
        tokens, logprobs = generate(workers.runners[1], PROMPTS, 2)
    np.testing.assert_array_equal(tokens, expected[0])
    np.testing.assert_allclose(logprobs, expected[1], atol=1e-3)


@pytest.mark.parametrize(
    ("family", "num_workers", "num_ranks", "cause"),
    [
        ("llama-3", 2, 1, "has experts"),
        (MIXTRAL, 6, 1, "5 experts are too few for 6"),
        (MIXTRAL, 2, 2, "workers of one rank"),
    ],
)
def test_a_model_that_cannot_be_spread_is_refused(family, num_workers, num_ranks, cause):
    config = open_checkpoint(family_folder(family)).config
    with pytest.raises(ModelError, match=cause):
        check_expert_parallel(config, num_workers, num_ranks)


@pytest.mark.parametrize("name", ["min_workers", "max_workers", "prefill_workers"])
def test_a_fleet_whose_workers_change_or_differ_is_refused(name):
    options = FleetOptions(enable_expert_parallel=True, workers=4, **{name: 2})
    with pytest.raises(ConfigError, match="fixed number"):
        options.check_spread_experts()
