"""The engine's thread, and `LocalBackend` on top of it."""

import asyncio
import queue
import threading
import time

import pytest

from support.engines import make_submission, tokens
from support.fake_runner import FakeRunner, expected_tokens
from support.served import eventually
from warmfleet.core.errors import (
    GenerationError,
    InvalidRequestError,
    RunnerBrokenError,
    UnavailableError,
)
from warmfleet.core.options import EngineOptions
from warmfleet.wire.generation import StepOutput
from warmfleet.workers.engine.engine import Engine
from warmfleet.workers.engine.local import WAVE_SUBMISSIONS, LocalBackend
from warmfleet.workers.engine.loop import EngineLoop
from warmfleet.workers.kv.tiers import BlockStore
from warmfleet.workers.kv.transfers import LocalMover

TIMEOUT_S = 20


@pytest.fixture
def runner():
    return FakeRunner(num_blocks=16)


@pytest.fixture
def engine(runner):
    store = BlockStore(runner, 1e-4)
    mover = LocalMover(store)
    yield Engine(runner, EngineOptions(), mover, store.num_host_blocks)
    mover.close()


@pytest.fixture
def heard():
    return queue.Queue()


@pytest.fixture
def loop(engine, heard):
    loop = EngineLoop(engine, heard.put, heard.put)
    loop.start()
    yield loop
    loop.stop()


@pytest.fixture
def backend(engine):
    backend = LocalBackend(engine)
    yield backend
    backend.close()


def news_before_output(heard):
    news = []
    while not isinstance(item := heard.get(timeout=TIMEOUT_S), StepOutput):
        news.append(item)
    return news, item


class Collector:
    """A sink that may cancel one choice at its first token."""

    def __init__(self, backend, prompt, max_tokens=4, cancel=None, **settings):
        self.submission = make_submission(backend.spec, prompt, max_tokens, **settings)
        self.tokens = {choice.index: [] for choice in self.submission.choices}
        self.done = asyncio.get_running_loop().create_future()
        self._open, self._cancel = set(self.tokens) - {cancel}, cancel
        self._ticket = backend.submit(self.submission, self)

    def on_start(self, start):
        self.report = start.report

    def on_token(self, choice, token_id, logprobs):
        self.tokens[choice].append(token_id)
        if choice == self._cancel:
            self._ticket.cancel(choice)

    def on_end(self, choice, reason):
        self._open.remove(choice)
        if not self._open:
            self.done.set_result(self)

    def on_error(self, error):
        self.done.set_exception(error)

    def expected(self, choice=0):
        return expected_tokens(self.submission.prompt, self.submission.sampling, choice)


def test_news_of_a_prompts_blocks_comes_before_its_first_token(loop, runner, heard):
    submission = make_submission(runner.info.spec, tokens(40))
    loop.submit(submission)
    news, output = news_before_output(heard)
    accepted = next(each for each in news if each.accepted)
    assert accepted.accepted == (submission.key,) and accepted.stats.queued_tokens == 40
    assert news[-1].settled == (submission.key,) and len(news[-1].events) == 2
    assert len(output.token_ids) == 1


def test_a_refusal_does_not_wait_for_the_step_and_a_stuck_step_shows_its_age(loop, runner, heard):
    is_running, release = threading.Event(), threading.Event()
    runner.before_run = lambda plan: (is_running.set(), release.wait(TIMEOUT_S))
    spec = runner.info.spec
    loop.submit(make_submission(spec, tokens(40)), make_submission(spec, tokens(999)))
    assert news_before_output(heard)[1].failures
    assert is_running.wait(TIMEOUT_S)
    time.sleep(0.05)
    assert loop.step_age_s >= 0.05
    release.set()


def test_an_idle_loop_sleeps_until_a_lender_has_waited_long_enough(loop, engine, runner):
    steps, step = [], engine.step
    engine.step = lambda hook: steps.append(1) or step(hook)
    hashes = make_submission(runner.info.spec, tokens(40)).hashes
    assert len(loop.lend(hashes, wait_s=0.2).result(TIMEOUT_S).places) == 0
    time.sleep(0.1)
    assert len(steps) <= 4 and loop.step_age_s == 0


def test_a_call_that_raises_harms_only_its_future(loop):
    with pytest.raises(ZeroDivisionError):
        loop.call(lambda engine: 1 / 0).result(TIMEOUT_S)
    assert loop.call(lambda engine: engine.stats().free_blocks).result(TIMEOUT_S) == 16


def test_a_stopped_loop_leaves_no_future_waiting(loop, runner):
    waiting = loop.lend(make_submission(runner.info.spec, tokens(40)).hashes, wait_s=20)
    loop.report().result(TIMEOUT_S)
    loop.stop()
    assert loop.done.result(0) is None and len(waiting.result(0).places) == 0
    with pytest.raises(UnavailableError):
        loop.give_back(1).result(0)


async def test_submissions_of_one_turn_share_a_step(backend, runner):
    sinks = []
    for seed in range(5):
        sinks.append(Collector(backend, tokens(10, seed)))
        time.sleep(0.005)
    await asyncio.gather(*(sink.done for sink in sinks))
    assert runner.step_sizes == [50, 5, 5, 5]
    assert all(sink.tokens[0] == sink.expected() for sink in sinks)


async def test_a_runner_that_finishes_late_starts_on_a_long_list_before_its_turn_is_over():
    runner = FakeRunner(num_blocks=512, finishes_late=True)
    backend = LocalBackend(Engine(runner, EngineOptions(), LocalMover(BlockStore(runner))))
    sinks = [Collector(backend, tokens(3, seed), 1) for seed in range(WAVE_SUBMISSIONS + 1)]
    assert eventually(lambda: runner.step_sizes)  # It blocks the event loop.
    await asyncio.gather(*(sink.done for sink in sinks))
    backend.close()
    assert all(sink.tokens[0] == sink.expected() for sink in sinks)


async def test_a_sink_hears_nothing_more_of_a_choice_that_it_cancelled(backend):
    sink = await Collector(backend, tokens(10), 30, cancel=1, n=2, temperature=1.0).done
    assert sink.tokens == {0: sink.expected(0), 1: sink.expected(1)[:1]}


async def test_finished_copies_wake_the_loop_and_a_reset_forgets_them(backend):
    for seed in (0, 1, 0):
        sink = await Collector(backend, tokens(241, seed)).done
    assert sink.report.hit_host == 240 and sink.tokens[0] == sink.expected()
    await backend.reset_cache()
    assert backend.stats().cached_blocks == 0
    assert (await Collector(backend, tokens(241)).done).report.num_cached_tokens == 0


async def test_failures_become_typed_errors(backend, runner):
    with pytest.raises(InvalidRequestError, match=r"^prompt: has 999 tokens"):
        await Collector(backend, tokens(999)).done
    runner.before_run = lambda plan: 1 / 0
    with pytest.raises(GenerationError, match="ZeroDivisionError"):
        await Collector(backend, tokens(9)).done


async def test_a_broken_runner_ends_the_thread_and_fails_running_and_later_requests(
    backend, runner
):
    def die(plan):
        raise RunnerBrokenError("gone")

    runner.before_run = die
    for _ in range(2):
        with pytest.raises(UnavailableError, match="gone"):
            await Collector(backend, tokens(9)).done
