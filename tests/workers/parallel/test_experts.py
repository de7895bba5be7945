"""Workers that share a model's experts give what one worker gives, whatever the others do."""

import asyncio
import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

import numpy as np
import pytest

from support.engines import make_submission
from support.families import FAMILIES, family_folder
from support.gpu_doubles import pretend_gpu
from support.served import eventually
from support.stepping import generate, random_prompts, score_in_chunks, small_options
from support.wired import until
from warmfleet.core.errors import ConfigError, ModelError, RunnerBrokenError
from warmfleet.core.options import FleetOptions
from warmfleet.models import open_checkpoint
from warmfleet.models.shard import check_expert_parallel
from warmfleet.wire.channels import Credentials
from warmfleet.workers.gpu.launch import Launcher
from warmfleet.workers.parallel import collectives, experts
from warmfleet.workers.parallel.collectives import Collectives
from warmfleet.workers.parallel.experts import ExpertExchange
from warmfleet.workers.parallel.links import ExpertsMeeting, RankGroup
from warmfleet.workers.runner.machine import MachineShare
from warmfleet.workers.serving.server import WorkerServer
from warmfleet.workers.start.build import build_runner, start_runner

HOST = "127.0.0.1"
PROMPTS = random_prompts(2, 17, 60)
MIXTRAL = "mixtral"  # with 5 experts, which divide evenly among neither 2 nor 4
TIMEOUTS = FleetOptions(step_timeout=4, hang_timeout=96)
PATIENCE_S = 100


class Workers(contextlib.ExitStack):
    """The runners of a fleet's workers, each with the thread that serves while it is idle."""

    def __init__(self, family, size, **options):
        super().__init__()
        self._options = small_options(family_folder(family), **{"device": "cpu"} | options)
        self._size = size
        self.now_s = 0.0  # The timeouts run by this, which only a test moves.
        with socket.create_server((HOST, 0)) as probe:
            self._port = probe.getsockname()[1]
        self.threads = self.enter_context(ThreadPoolExecutor(4 * size))
        self.runners, self.exchanges, self.memory = {}, {}, {}

    def __enter__(self):
        for rank in range(self._size):
            self.start(rank)
        return self

    def start(self, rank):
        group = RankGroup(rank, self._size, HOST, 0, secret="secret")
        exchange = ExpertExchange(group, TIMEOUTS, lambda: self.now_s)
        started = start_runner(self._options, MachineShare(self._size, 1), None, exchange)
        exchange.meet_at(ExpertsMeeting(HOST, self._port))
        self.callback(self.threads.submit(exchange.serve_while_idle).result, 60)
        self.callback(exchange.close)
        self.runners[rank], self.exchanges[rank] = started.runner, exchange
        self.memory[rank] = started.memory

    def alone(self):
        return build_runner(self._options)

    def tell(self, **news):
        for exchange in self.exchanges.values():
            exchange.meet_at(ExpertsMeeting(HOST, self._port, **news))

    def problems(self):
        return [exchange.check() for exchange in self.exchanges.values()]

    def hang_experts(self, rank):
        """From now on that worker's experts hang, in the middle of a round."""
        gate, layers = self.enter_context(Gate()), self.exchanges[rank]._layers
        layers[:] = [replace(each, run=gate.before(each.run)) for each in layers]
        return gate

    @contextlib.asynccontextmanager
    async def server(self, rank):
        server = WorkerServer(self.runners[rank], TIMEOUTS, Credentials.create(), HOST)
        await server.start(rank, 1, step_clock=self.exchanges[rank].step_clock)
        try:
            yield server
        finally:
            self.exchanges[rank].close()
            await server.stop()


class Gate(contextlib.AbstractContextManager):
    """Holds up calls until it is opened."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def before(self, function):
        def held(*arguments):
            self.reached.set()
            self.opened.wait()
            return function(*arguments)

        return held

    def __exit__(self, *_):
        self.opened.set()


def calls_of(monkeypatch, owner, name):
    """A list that grows as each call begins."""
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or function(*given))
    return calls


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
def test_a_step_waits_for_the_replacement_of_a_worker_that_has_left(size, victim, monkeypatch):
    with Workers(MIXTRAL, size) as workers:
        survivor = 1 - victim
        expected = generate(workers.alone(), PROMPTS, 4)
        assert_same_bits(generate(workers.runners[survivor], PROMPTS, 4), expected)

        waits = calls_of(monkeypatch, workers.exchanges[survivor], "_connect")
        workers.exchanges[victim].close()
        answer = workers.threads.submit(generate, workers.runners[survivor], PROMPTS, 4)
        eventually(lambda: waits)
        assert not answer.done()
        with pytest.raises(RunnerBrokenError, match="has left"):
            generate(workers.runners[victim], PROMPTS, 1)

        workers.start(victim)
        assert_same_bits(answer.result(60), expected)


def submit_prompt(server, runner):
    server.engine.submit(make_submission(runner.info.spec, PROMPTS[-1]))


@pytest.mark.parametrize("where", ["between rounds", "in a round", "gone"])
async def test_a_step_that_waits_for_a_peer_is_not_stuck(where, monkeypatch):
    with Workers(MIXTRAL, 2) as workers, contextlib.ExitStack() as peer:
        generate(workers.runners[0], PROMPTS, 1)
        async with workers.server(0) as server:
            has_hung = None
            if where == "in a round":  # Both make the first all-to-all, and one the second.
                has_hung = workers.hang_experts(1).reached.is_set
                calls, num_calls = calls_of(monkeypatch, Collectives, "all_to_all"), 3
            elif where == "between rounds":
                peer.enter_context(workers.exchanges[1].in_step())
                calls, num_calls = calls_of(monkeypatch, experts, "_gather_demands"), 1
            else:
                # Worker 0's idle thread never gets a turn, so it is the step that tries to meet.
                monkeypatch.setattr(workers.exchanges[0], "_serve_once", lambda: 0.01)
                calls, num_calls = calls_of(monkeypatch, workers.exchanges[0], "_connect"), 1
                workers.exchanges[1].close()
            submit_prompt(server, workers.runners[0])
            await until(lambda: len(calls) >= num_calls and (not has_hung or has_hung()))
            workers.now_s += 50
            assert server.problem() is None
            culprit = "its experts ran for more than 4 s" if has_hung else None
            assert workers.problems() == [None, culprit]


async def test_of_two_busy_workers_only_the_one_that_is_stuck_has_a_problem(monkeypatch):
    with Workers(MIXTRAL, 2) as workers:
        generate(workers.runners[0], PROMPTS, 1)
        async with workers.server(0) as healthy, workers.server(1) as stuck:
            with Gate() as gate:
                local = workers.runners[1]._local
                monkeypatch.setattr(local, "launch", gate.before(local.launch))
                submit_prompt(stuck, workers.runners[1])
                await until(gate.reached.is_set)
                calls = calls_of(monkeypatch, experts, "_gather_demands")
                submit_prompt(healthy, workers.runners[0])
                await until(lambda: calls)
                workers.now_s += 5
                assert healthy.problem() is None
                assert stuck.problem() == "a step ran for more than 4 s"


async def test_a_step_behind_the_idle_threads_wait_is_not_stuck_but_one_beside_it_is(monkeypatch):
    with Workers(MIXTRAL, 2) as workers:
        generate(workers.runners[0], PROMPTS, 1)
        async with workers.server(0) as server:
            workers.hang_experts(1)
            calls = calls_of(monkeypatch, Collectives, "all_to_all")
            workers.threads.submit(generate, workers.runners[1], PROMPTS, 1)
            await until(lambda: len(calls) == 3)  # Worker 0's idle thread now waits.

            with Gate() as gate:
                server.engine.call(gate.before(lambda engine: None))
                await until(gate.reached.is_set)
                workers.now_s += 5
                assert server.problem() == "a step ran for more than 4 s"

            await until(lambda: server.engine.step_age_s == 0)
            steps = calls_of(monkeypatch, workers.exchanges[0], "in_step")
            submit_prompt(server, workers.runners[0])
            await until(lambda: steps)
            await asyncio.sleep(0.1)  # It has only the lock left to ask for.
            workers.now_s += 50
            assert server.problem() is None and workers.exchanges[0].check() is None


def test_news_of_a_loss_frees_a_worker_from_a_collective_whose_peer_hangs_up_on_nobody(monkeypatch):
    with Workers(MIXTRAL, 2) as workers:
        expected = generate(workers.runners[0], PROMPTS, 2)
        workers.hang_experts(1)
        calls = calls_of(monkeypatch, Collectives, "all_to_all")
        answer = workers.threads.submit(generate, workers.runners[0], PROMPTS, 2)
        eventually(lambda: len(calls) == 3)

        # The old worker's gloo connections stay open, as those of a node that is cut off do.
        kept_open = [workers.exchanges[1]._connection.collectives._group]
        workers.callback(kept_open.clear)
        workers.start(1)
        workers.threads.submit(workers.tell, num_lost=1).result(30)
        assert_same_bits(answer.result(30), expected)


def test_news_of_a_loss_frees_a_worker_whose_peer_fell_silent_as_they_met(monkeypatch):
    def break_off(*_):
        raise RuntimeError("The store has timed out.")

    with Workers(MIXTRAL, 2) as workers, Gate() as gate:
        expected = generate(workers.runners[0], PROMPTS, 2)
        with monkeypatch.context() as patch:
            patch.setattr(collectives, "FileStore", gate.before(break_off))
            stores = calls_of(patch, collectives, "FileStore")
            workers.tell(num_lost=1)
            eventually(lambda: len(stores) == 2)
        workers.tell(num_lost=2)
        answer = workers.threads.submit(generate, workers.runners[0], PROMPTS, 2)
        assert_same_bits(answer.result(60), expected)


def test_workers_that_wait_for_each_other_meet_again_and_keep_their_step(monkeypatch):
    with Workers(MIXTRAL, 2) as workers:
        expected = generate(workers.runners[0], PROMPTS, 2)
        workers.tell(is_whole=True)
        for exchange in workers.exchanges.values():  # These links lose all that is sent on them.
            monkeypatch.setattr(exchange._connection.links, "send", lambda message: None)
        calls = calls_of(monkeypatch, experts, "_gather_demands")
        runners = workers.runners.values()
        answers = [workers.threads.submit(generate, each, PROMPTS, 2) for each in runners]
        eventually(lambda: len(calls) == 2)

        workers.now_s += PATIENCE_S + 1
        assert workers.problems() == [None, None]
        for answer in answers:
            assert_same_bits(answer.result(60), expected)
        workers.now_s += 10 * PATIENCE_S
        assert workers.problems() == [None, None]


def test_a_worker_that_cannot_meet_the_others_gives_up_only_if_all_are_up(monkeypatch):
    with Workers(MIXTRAL, 2) as workers:
        generate(workers.runners[0], PROMPTS, 1)
        exchange = workers.exchanges[1]
        attempts = calls_of(monkeypatch, exchange, "_connect")
        workers.exchanges[0].close()
        eventually(lambda: attempts)
        workers.now_s += 10 * PATIENCE_S  # for a replacement that finds no room
        assert exchange.check() is None

        workers.tell(is_whole=True)
        workers.now_s += 2 * PATIENCE_S
        assert exchange.check() is None
        workers.now_s += 1
        assert "waited 200 s for the other workers, though all are up" in exchange.check()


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
