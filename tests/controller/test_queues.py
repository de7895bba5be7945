"""Placement predicts a request's wait by the order in which workers really take prompts."""

import random

import numpy as np
import pytest

from support.placement import ScriptedFleet, prompt
from warmfleet.controller import costs, queues
from warmfleet.controller.state import ControllerState
from warmfleet.workers.scheduler.prompt_order import Prompt, PromptOrder

SESSION = prompt(alice=200)
RATES = {"prefill_tokens_per_s": 1000, "pull_tokens_per_s": 20_000, "free_blocks": 2000}


def flooded(queued, policy="cache-aware", **sender):
    """Each of two workers has prompts of these many blocks to compute. The first has a session."""
    fleet = ScriptedFleet(0, **RATES)
    fleet.state = ControllerState("cache-aware", 16, 10, scheduling_policy=policy)
    fleet.start(0)
    fleet.start(1)
    fleet.store(0, SESSION)
    # A flood reaches both workers all along, and not one after the other.
    arrivals = [(n / len(queued[w]), w, size) for w in (0, 1) for n, size in enumerate(queued[w])]
    keys = [], []
    for _, worker_id, size in sorted(arrivals):
        cold = prompt(**{f"cold{fleet.key}": size})
        fleet.place(cold, excluded=(1 - worker_id,), max_tokens=256, **sender)
        keys[worker_id].append(fleet.key)
    for worker_id, sizes in enumerate(queued):
        stats = {"queued_tokens": 16 * sum(sizes) + 5 * len(sizes), "num_waiting": len(sizes)}
        fleet.report(worker_id, stats=stats, accepted=tuple(keys[worker_id]))
    return fleet


def worker_of_turn(fleet, **sender):
    return fleet.place(prompt(alice=200, more=3), max_tokens=256, **sender).member.worker_id


def test_a_cached_turn_stays_beside_a_long_prompt_unless_workers_go_by_arrival():
    assert worker_of_turn(flooded([[1500], []])) == 0
    assert worker_of_turn(flooded([[1500], []], policy="fcfs")) == 1


def test_a_flood_moves_its_own_tenants_sessions_and_no_others():
    sizes = [[2] * 600, [2] * 450]
    assert worker_of_turn(flooded(sizes, tenant=7), tenant=7) == 1
    assert worker_of_turn(flooded(sizes, tenant=7), tenant=8) == 0
    assert worker_of_turn(flooded(sizes, tenant=7, is_batch=True), tenant=7) == 0
    assert worker_of_turn(flooded(sizes, tenant=7, weight=1e4), tenant=8) == 1


def test_a_cold_prompt_avoids_the_longer_ones_that_it_would_delay():
    assert flooded([[500] * 3, []]).place(prompt(new=50), max_tokens=1).member.worker_id == 1


def test_more_tenants_than_lines_are_counted_and_leave_nothing():
    fleet = ScriptedFleet(1)
    for tenant in range(3 * queues.MAX_LINES):
        fleet.place(prompt(**{f"t{tenant}": tenant}), tenant=tenant)
    fleet.state.check_invariants()
    fleet.report(0, settled=tuple(range(1, fleet.key + 1)))
    assert not fleet.state._placer.flights.log.lines.view(np.uint8).any()


def tokens_ahead(prompts, new):
    """Runs the workers' own rule in small steps, and counts what it computes before `new` ends."""
    order = PromptOrder(max_num_batched_tokens=16)
    prompts = [*prompts, new]
    num_ahead = 0
    while new.num_left:
        picked = order.pick(prompts)
        count = min(16, picked.num_left)
        order.charge(picked, count, prompts)
        picked.num_left -= count
        num_ahead += count * (picked is not new)
        prompts = [each for each in prompts if each.num_left]
    return num_ahead


@pytest.mark.parametrize("seed", range(10))
def test_the_predicted_wait_is_near_that_of_the_workers_own_rule(seed, monkeypatch):
    for name in ("join", "predict", "_size_of"):  # Python cannot call their compiled forms.
        monkeypatch.setattr(queues, name, getattr(queues, name).py_func)
    rng = random.Random(seed)
    lines = queues.new_lines().view(np.recarray)
    load = np.zeros(1, costs.LOAD).view(np.recarray)[0]
    senders = [queues.Sender(1, 1.0), queues.Sender(2, 0.5), queues.Sender(3, 2.0)]
    prompts = []
    for _ in range(12):
        sender, size = rng.choice(senders), rng.choice([40, 200, 3000, 12_000])
        queues.join(lines, load, 0, sender, size)
        prompts.append(Prompt(None, sender.name, sender.weight, size, is_started=True))
    load.queued_tokens = load.flight_tokens
    predicted = queues.predict(lines, load, 0, senders[0], 700.0, False).ahead_tokens
    real = tokens_ahead(prompts, Prompt(None, 1, 1.0, 700, is_started=True))
    assert predicted == pytest.approx(real, rel=0.3)
    assert real < load.queued_tokens / 2  # so the whole queue would be no prediction
