"""The simulated worker against the real engine, on the same seeded requests.

Where their models of time cannot matter, they must agree on every request and every block: with
one request at a time, and in bursts of sequences that never grow. In free-running traffic they
must agree within a margin.
"""

import functools
import math
from dataclasses import dataclass, field, replace

import numpy as np
import pytest

from support.engines import Driver, make_submission
from support.fake_runner import FakeRunner, expected_tokens
from warmfleet.cache.events import DEVICE_REMOVED
from warmfleet.cache.hashing import hash_blocks
from warmfleet.cache.pool import BlockPool
from warmfleet.cache.reuse_hints import END_TURN, TOOL_USE, UNFINISHED
from warmfleet.core.spec import (
    FULL_ONLY,
    CacheGroups,
    FullAttentionGroup,
    RecurrentGroup,
    WindowGroup,
)
from warmfleet.simulator.sizing import Machine
from warmfleet.simulator.streams import Clock
from warmfleet.simulator.trace import TraceRequest
from warmfleet.simulator.worker import SimulatedRequest, SimulatedWorker
from warmfleet.wire.generation import Submission
from warmfleet.wire.placement import CacheHint, Member
from warmfleet.workers.scheduler.waiting import WaitingLine

BLOCK = 16
STEP_TOKENS = 256
INSTANT = 1e9  # tokens a second
WINDOW = CacheGroups.of(FullAttentionGroup(), WindowGroup(window=24, width=1))
RECURRENT = CacheGroups.of(FullAttentionGroup(), RecurrentGroup(width=2))


def machine(num_blocks, **changes):
    """By default a prefill takes no time, and no request lasts until the next arrives."""
    default = Machine(
        num_blocks=num_blocks,
        block_size=BLOCK,
        eviction="lru",
        prefill_tokens_per_s=INSTANT,
        decode_tokens_per_s=1e5,
        step_tokens=None,
        pull_tokens_per_s=INSTANT,
        groups=FULL_ONLY,
        host_blocks=0,
        host_tokens_per_s=INSTANT,
        disk_tokens_per_s=INSTANT,
    )
    return replace(default, **changes)


@dataclass
class Turn:
    """One request, in the form that each side takes."""

    submission: Submission
    traced: TraceRequest
    text: list  # the prompt with its answer


class Traffic:
    """Makes requests whose answers are known, so that a later turn can repeat them."""

    def __init__(self, seed, groups=FULL_ONLY):
        self.random = np.random.default_rng(seed)
        self._spec = FakeRunner(block_size=BLOCK, groups=groups).info.spec
        self._seen = set()

    def words(self, fewest, most):
        return self.random.integers(0, 1000, self.random.integers(fewest, most + 1)).tolist()

    def turn(self, arrival_s, prompt, num_output, ending=UNFINISHED):
        # With a seed of its own, a repeated prompt gets another answer.
        sampling = {"temperature": 1.0, "seed": int(self.random.integers(2**31))}
        submission = make_submission(self._spec, prompt, num_output, **sampling)
        answer = expected_tokens(prompt, submission.sampling)
        if ending != UNFINISHED:  # It ends at a stop token, and its first token may mark a call.
            answer = answer[: answer.index(answer[-1]) + 1]
            sampling["stop_token_ids"] = (answer[-1],)
            submission = make_submission(self._spec, prompt, num_output + 1, **sampling)
        if ending == TOOL_USE:
            submission = replace(submission, call_token_ids=(answer[0],))
        text = prompt + answer
        hashes = hash_blocks(submission.root, text[:-1], BLOCK)
        # The controller tells a worker how much of a prompt the fleet has seen.
        num_seen = sum(each.tobytes() in self._seen for each in submission.hashes)
        submission = replace(submission, hint=CacheHint(num_blocks_seen=num_seen))
        self._seen.update(each.tobytes() for each in hashes)
        traced = TraceRequest(arrival_s, len(prompt), len(answer), hashes, ending)
        return Turn(submission, traced, text)


def conversations(seed, num_turns=80, num_users=8, groups=FULL_ONLY, tick_s=1.0, grows=True):
    """Users under two system prompts come back soon after a tool call, and late after an answer.

    Now and then one repeats its last prompt, or starts afresh. No two arrive in the same tick.
    Unless a sequence `grows`, its answer ends within its prompt's last block.
    """
    traffic = Traffic(seed, groups)
    random = traffic.random
    systems = [traffic.words(32, 50) for _ in range(2)]
    prompts = [systems[user % 2] + traffic.words(10, 60) for user in range(num_users)]
    due = list(range(num_users))
    turns = []
    tick = 0
    for _ in range(num_turns):
        user = int(np.argmin(due))
        tick = max(tick + 1, due[user])
        ending = random.choice([TOOL_USE, END_TURN, UNFINISHED], p=[0.5, 0.4, 0.1])
        num_output = int(random.integers(1, 20))
        if not grows:
            num_output = min(num_output, -len(prompts[user]) % BLOCK + 1)
        turn = traffic.turn((tick + 0.1) * tick_s, prompts[user], num_output, ending)
        turns.append(turn)
        due[user] = tick + int(random.integers(3, 9) * (1 if ending == TOOL_USE else 5))
        if len(turn.text) > 200:
            prompts[user] = systems[user % 2] + traffic.words(10, 60)
        elif random.random() < 0.9:
            prompts[user] = turn.text + traffic.words(1, 30)
    return turns


def bursts(seed, num_bursts=5, burst_size=16):
    """Questions about a few documents arrive together, and queue for the pool.

    Every answer just fills its prompt's last block. So a sequence takes the same blocks whether
    they are allocated at once or as it grows, and sequences end in the order of their admission.
    """
    traffic = Traffic(seed)
    documents = [traffic.words(size * BLOCK, size * BLOCK) for size in (2, 3, 4, 5, 6, 7, 8)]
    turns = []
    for burst in range(num_bursts):
        for _ in range(burst_size):
            document = documents[traffic.random.integers(len(documents))]
            length = BLOCK * int(traffic.random.integers(1, 5)) - 3
            turns.append(
                traffic.turn(10 * burst + 0.1, document + traffic.words(length, length), 4)
            )
    return turns


@dataclass
class Run:
    """What a worker did with some turns, which are named by their positions."""

    admitted: list = field(default_factory=list)  # in the order in which their prefills ended
    reused: list = field(default_factory=list)  # each turn's tokens: (from the device, the host)
    evicted: list = field(default_factory=list)  # hashes, in the order that they left the device
    ttfts_s: list = field(default_factory=list)
    hit_rate: float = 0.0

    def read(self, news, positions):
        """Both sides tell the controller the same things, in the same form."""
        self.admitted += [positions[key] for key in news.settled]
        removed = news.events.hashes[news.events.kinds == DEVICE_REMOVED]
        self.evicted += [each.tobytes() for each in removed]

    def set_reused(self, reused, turns):
        self.reused = reused
        self.hit_rate = np.sum(reused) / sum(turn.traced.num_prompt_tokens for turn in turns)


def simulate(turns, machine):
    clock = Clock()
    worker = SimulatedWorker(Member(0, 0, "0"), machine, clock, disk=None)
    worker.report()  # The first is a snapshot.
    run = Run()
    jobs = []

    def run_until(time_s):
        clock.run_until(time_s)
        news = worker.report().news
        assert not news.is_snapshot, "events were lost"
        run.read(news, range(len(turns)))

    for position, turn in enumerate(turns):
        run_until(turn.traced.arrival_s)
        jobs.append(SimulatedRequest(position, turn.traced, turn.submission.hashes))
        jobs[-1].num_blocks_seen = turn.submission.hint.num_blocks_seen
        worker.submit(jobs[-1])
    run_until(clock.now_s + 1000)
    run.set_reused([(job.local_tokens, job.host_tokens) for job in jobs], turns)
    run.ttfts_s = [job.ttft_s for job in jobs]
    return run


def run_engine(turns, machine):
    """With `step_tokens`, a step takes the time that the simulator assumes, and otherwise none."""
    driver = Driver(
        num_blocks=machine.num_blocks,
        block_size=BLOCK,
        max_num_batched_tokens=STEP_TOKENS,
        host_blocks=machine.host_blocks,
        groups=machine.groups,
        eviction=machine.eviction,
        speculation="off",
    )
    run = Run()
    positions = {turn.submission.key: position for position, turn in enumerate(turns)}
    first_token_s = {}

    def take_time(plan):
        driver.now_s += 1 / machine.decode_tokens_per_s
        driver.now_s += (len(plan.token_ids) - 1) / machine.prefill_tokens_per_s

    def read_news():
        news = driver.engine.take_news()
        run.read(news, positions)
        first_token_s.update(dict.fromkeys(news.settled, driver.now_s))

    def step():
        driver.step()
        is_copying = bool(driver.mover.jobs)
        driver.mover.finish_all()
        return driver.engine.is_busy or is_copying

    def run_until(time_s):
        while driver.now_s < time_s and step():
            pass

    driver.read_news = read_news
    driver.engine.check_invariants = lambda: None  # The engine's own tests pay for that.
    if machine.step_tokens:
        driver.runner.before_run = take_time
    for turn in turns:
        run_until(turn.traced.arrival_s)
        was_idle = driver.now_s < turn.traced.arrival_s
        if was_idle:
            driver.now_s = turn.traced.arrival_s
            step()  # It reads the clock.
        driver.send(turn.submission)
        if was_idle:
            step()  # An idle worker starts on the first of a burst before it hears of the rest.
    run_until(math.inf)

    answers = [driver.answers[turn.submission.key] for turn in turns]
    assert all(answer.is_right for answer in answers)
    run.set_reused([(each.report.hit_local, each.report.hit_host) for each in answers], turns)
    run.ttfts_s = [first_token_s[turn.submission.key] - turn.traced.arrival_s for turn in turns]
    return run


def differences(simulated, real):
    names = ("admitted", "reused", "evicted")
    return {name for name in names if getattr(simulated, name) != getattr(real, name)}


EXACT_CASES = {
    "lru": (conversations, machine(40)),
    # Adaptive eviction learns from a prompt's blocks. A real sequence takes its answer's blocks
    # after that and a simulated one before, so sequences that grow may evict in another order.
    "adaptive": (functools.partial(conversations, grows=False), machine(40, eviction="adaptive")),
    "roomy burst": (bursts, machine(1000)),
    "tight burst": (bursts, machine(30)),
}


@functools.cache
def real_run(case, seed):
    workload, sizes = EXACT_CASES[case]
    turns = workload(seed)
    return turns, run_engine(turns, sizes)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("case", EXACT_CASES)
def test_both_admit_reuse_and_evict_exactly_alike(case, seed):
    turns, real = real_run(case, seed)
    simulated = simulate(turns, EXACT_CASES[case][1])
    assert simulated.admitted == real.admitted
    assert simulated.reused == real.reused
    assert simulated.evicted == real.evicted
    # The workload does what it is there for.
    assert real.hit_rate > 0.3
    assert (len(real.evicted) > 100) == (case != "roomy burst")
    assert (real.admitted != sorted(real.admitted)) == ("burst" in case)


def take_a_block_too_many(right):
    return lambda worker, job: right(worker, job) + 1


def free_a_prefix_before_its_tail(right):
    return lambda pool, blocks, **named: right(pool, blocks[::-1].copy(), **named)


def forget_how_turns_end(right):
    return lambda pool, blocks, ending: right(pool, blocks, ending=UNFINISHED)


def admit_in_order_of_arrival(right):
    return lambda line: (next(iter(line.entries)), 0)


@pytest.mark.parametrize(
    ("case", "owner", "method", "fault", "symptom"),
    [
        ("lru", SimulatedWorker, "_blocks_to_run", take_a_block_too_many, "evicted"),
        ("lru", BlockPool, "free", free_a_prefix_before_its_tail, "reused"),
        ("adaptive", BlockPool, "free", forget_how_turns_end, "evicted"),
        ("tight burst", WaitingLine, "choose", admit_in_order_of_arrival, "admitted"),
    ],
)
def test_a_fault_planted_in_the_simulator_is_caught(
    monkeypatch, case, owner, method, fault, symptom
):
    turns, real = real_run(case, 0)
    monkeypatch.setattr(owner, method, fault(getattr(owner, method)))
    assert symptom in differences(simulate(turns, EXACT_CASES[case][1]), real)


def test_a_large_host_tier_gives_both_the_same_blocks():
    turns = conversations(0)
    sizes = machine(30, host_blocks=400)
    simulated = simulate(turns, sizes)
    real = run_engine(turns, sizes)
    assert simulated.evicted == real.evicted
    assert sum(from_host for _, from_host in real.reused) > 1000
    # Only a real worker computes the block of a prompt's last token rather than fetch it.
    in_blocks = [np.array(run.reused) // BLOCK for run in (simulated, real)]
    np.testing.assert_array_equal(*in_blocks)


def test_a_real_host_tier_is_smaller_by_what_it_copies_ahead_of_eviction():
    turns = conversations(0)
    real = run_engine(turns, machine(30, host_blocks=40))
    whole = simulate(turns, machine(30, host_blocks=40))
    # The engine looks a quarter of so small a pool ahead.
    smaller = simulate(turns, machine(30, host_blocks=40 - 30 // 4))
    assert real.hit_rate == pytest.approx(smaller.hit_rate, abs=0.01)
    assert real.hit_rate < whole.hit_rate - 0.02


@pytest.mark.parametrize("groups", [WINDOW, RECURRENT], ids=["window", "recurrent"])
@pytest.mark.parametrize(("num_blocks", "margin"), [(2000, 0.002), (80, 0.05)])
def test_windows_and_states_agree_within_a_margin(groups, num_blocks, margin):
    turns = conversations(0, groups=groups)
    sizes = machine(num_blocks, groups=groups)
    simulated = simulate(turns, sizes)
    real = run_engine(turns, sizes)
    assert simulated.hit_rate == pytest.approx(real.hit_rate, abs=margin)


@pytest.mark.parametrize("eviction", ["lru", "adaptive"])
def test_overlapping_requests_in_a_tight_pool_agree_within_a_margin(eviction):
    turns = conversations(1, num_turns=200, tick_s=0.05)
    pace = {"prefill_tokens_per_s": 2000, "decode_tokens_per_s": 100, "step_tokens": STEP_TOKENS}
    sizes = machine(40, eviction=eviction, **pace)
    simulated = simulate(turns, sizes)
    real = run_engine(turns, sizes)
    assert simulated.hit_rate == pytest.approx(real.hit_rate, abs=0.03)
    assert len(simulated.evicted) == pytest.approx(len(real.evicted), rel=0.05)
    # These are times on the simulated clock, which the engine runs on too.
    assert np.mean(simulated.ttfts_s) == pytest.approx(np.mean(real.ttfts_s), rel=0.25)
