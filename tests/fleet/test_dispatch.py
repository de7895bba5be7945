"""The gateway's decisions under faults, with scripted workers and no sockets."""

import random
from dataclasses import replace

import numpy as np
import pytest

from support.fake_runner import FakeRunner
from support.wired import Heard, submission_of
from warmfleet.core.errors import GenerationError, UnavailableError
from warmfleet.fleet.dispatch import Dispatcher
from warmfleet.fleet.route import MAX_STRIKES
from warmfleet.wire.cache_report import CacheReport
from warmfleet.wire.generation import End, EndReason, Priority, Sampling, Start, StepOutput
from warmfleet.wire.placement import Attempt, CacheHint, Member, Placement, PlacementReason

SPEC = FakeRunner().info.spec
POISON = 666


class Worker:
    """Token `i` of choice `c` of a prompt `[p]` is `1000 * p + 100 * c + i`."""

    def __init__(self, worker_id, epoch):
        self.member, self.up, self.draining = Member(worker_id, epoch, ""), True, False
        self.new, self.running = [], {}

    def submit(self, submission):
        self.new.append(submission.key)
        for choice in submission.choices:
            self.running[submission.key, choice.index] = submission, len(choice.generated)

    def cancel(self, key, choice):
        self.running = {
            (k, c): v for (k, c), v in self.running.items() if k != key or choice not in (None, c)
        }

    def is_poisoned(self):
        return any(submission.prompt[0] == POISON for submission, _ in self.running.values())

    def step(self):
        starts, self.new = tuple(Start(key, CacheReport(), 0, 0) for key in self.new), []
        rows, ends = [], []
        for (key, choice), (submission, done) in list(self.running.items()):
            rows.append((key, choice, 1000 * int(submission.prompt[0]) + 100 * choice + done))
            self.running[key, choice] = submission, done + 1
            if done + 1 == submission.sampling.max_tokens:
                del self.running[key, choice]
                ends.append(End(key, choice, EndReason.LENGTH))
        keys, choices, tokens = np.array(rows, np.int64).reshape(-1, 3).T
        return StepOutput(starts, keys, choices, tokens, {}, tuple(ends), ())


class World:
    def __init__(self, num_workers, seed=0, num_needed=0):
        self.rng, self.up, self.questions, self.epoch = random.Random(seed), True, [], 0
        self.placed, self.deaths = set(), 0
        self.now_s = 0.0
        self.dispatcher = Dispatcher(self, lambda: self.now_s, num_needed=num_needed)
        for worker_id in range(num_workers):
            self.start(worker_id)

    def ask(self, request):
        self.questions.append(request)

    def release(self, key):
        self.placed.remove(key)

    def answer(self):
        questions, self.questions = self.questions, []
        for question in questions:
            worker_id = self.rng.randrange(len(self.dispatcher.workers))
            member = list(self.dispatcher.workers)[worker_id]
            self.placed.add(question.key)
            self.dispatcher.on_answer(question.key, Placement(member, CacheHint()))

    def start(self, worker_id):
        self.epoch += 1
        worker = Worker(worker_id, self.epoch)
        workers = self.dispatcher.workers
        self.dispatcher.workers = {m: w for m, w in workers.items() if m.worker_id != worker_id}
        self.dispatcher.workers[worker.member] = worker
        self.dispatcher.on_workers_changed()

    def kill(self, worker):
        self.deaths += 1
        worker.up = False
        self.dispatcher.on_worker_lost(worker)

    def tick(self):
        self.answer()
        for worker in list(self.dispatcher.workers.values()):
            if not worker.up:
                self.start(worker.member.worker_id)
            elif worker.is_poisoned():
                self.kill(worker)
            else:
                self.dispatcher.on_step(worker.step())

    def submit(self, token, n=1, **fields):
        heard = Heard(n)
        submission = submission_of(SPEC, [token], Sampling(max_tokens=12), n)
        heard.ticket = self.dispatcher.submit(replace(submission, **fields), heard)
        heard.expected = [[1000 * token + 100 * c + i for i in range(12)] for c in range(n)]
        return heard


@pytest.mark.parametrize("num_workers", [1, 3])
async def test_a_request_that_kills_workers_fails_alone(num_workers):
    world = World(num_workers)
    answers = [world.submit(token) for token in range(10)]
    poison = world.submit(POISON)
    answers += [world.submit(token) for token in range(10, 20)]
    for _ in range(200):
        world.tick()
    assert isinstance(poison.done.exception(), GenerationError)
    assert world.deaths == MAX_STRIKES
    assert [answer.done.result().tokens for answer in answers] == [a.expected for a in answers]


@pytest.mark.parametrize("seed", range(20))
async def test_no_token_is_lost_or_repeated_under_random_faults(seed):
    world = World(3, seed)
    rng, answers, cancelled = world.rng, [], []
    for token in range(100):
        answers.append(world.submit(token, n=rng.choice([1, 1, 3])))
        if token % 5 == 0:
            world.kill(rng.choice(list(world.dispatcher.workers.values())))
        if rng.random() < 0.1:
            world.up, world.questions = not world.up, []
            world.dispatcher.on_controller_lost()
        if rng.random() < 0.1:
            cancelled.append(answers.pop(rng.randrange(len(answers))))
            cancelled[-1].ticket.cancel()
            cancelled[-1].expected = [list(tokens) for tokens in cancelled[-1].tokens]
        world.tick()
    for _ in range(60):
        world.tick()

    assert all(answer.tokens == answer.expected for answer in answers + cancelled)
    assert all(answer.done.result() and len(answer.starts) == 1 for answer in answers)
    assert not any(worker.running for worker in world.dispatcher.workers.values())
    assert not world.dispatcher._running and not world.dispatcher._load.total()


async def test_a_ticket_lists_each_attempt_with_its_reason_and_its_loss():
    world = World(2)
    heard = world.submit(1)
    world.tick()
    first = heard.ticket.worker
    world.up = False
    world.kill(next(w for m, w in world.dispatcher.workers.items() if m.worker_id == first))
    assert heard.ticket.attempts == [
        Attempt(first, PlacementReason.NEW, 0.0, 0.0, 0.0, "its worker was lost"),
        Attempt(1 - first, PlacementReason.BLIND, 0.0, 0.0),
    ]


async def test_idle_work_is_no_load_and_is_never_retried():
    world = World(2)
    heard = world.submit(POISON, priority=Priority.IDLE)
    assert world.questions[0].is_idle
    world.answer()
    assert not world.dispatcher._load.total()
    for _ in range(5):
        world.tick()
    assert isinstance(heard.done.exception(), GenerationError)
    assert world.deaths == 1


async def test_idle_work_is_dropped_without_the_controller_but_not_inside_submit():
    world = World(2)
    world.up = False
    heard = world.submit(1, priority=Priority.IDLE)
    assert not heard.done.done()
    world.dispatcher.expire(600)
    assert isinstance(heard.done.exception(), UnavailableError)
    assert not heard.ticket.attempts


async def test_requests_wait_for_a_worker_whose_experts_all_need_but_not_for_ever():
    world = World(2, num_needed=2)
    stalled = world.submit(1)
    world.tick()
    lost, survivor = sorted(world.dispatcher.workers.values(), key=lambda each: len(each.running))
    world.now_s = 1000
    world.kill(lost)
    assert not world.dispatcher.usable_workers()
    early = world.submit(2)

    world.now_s += 599
    late = world.submit(3)
    world.dispatcher.expire(600)
    assert not (stalled.done.done() or early.done.done())
    world.now_s += 2
    world.dispatcher.expire(600)
    for heard in (stalled, early):
        assert "holds experts has been down for 600 s" in str(heard.done.exception())
    assert not survivor.running

    for _ in range(14):
        world.tick()
    assert (await late).tokens == late.expected
