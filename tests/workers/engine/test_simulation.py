"""Two engines under seeded chaos. The fake runner raises on any read of a wrong block."""

import dataclasses
import logging
import random
import re
from concurrent.futures import Future

import numpy as np
import pytest

from support.engines import Driver, Oracle, only_window, tokens, with_state, with_window
from support.fake_runner import expected_logprobs, expected_tokens
from warmfleet.core.ownership import ForgetOrder, number_of
from warmfleet.core.spec import FULL_ONLY
from warmfleet.wire.generation import Choice, Sampling
from warmfleet.wire.placement import CacheHint, PullSource


class Simulation:
    def __init__(
        self, seed, block_size, finishes_late, groups=FULL_ONLY, directory=None, tenants=()
    ):
        self.tenants = tenants
        self.directory = directory
        self.finishes_late, self.groups = finishes_late, groups
        self.rng = rng = random.Random(seed)
        self.block_size = block_size
        self.prefixes = [tokens(rng.randint(2, 6) * block_size, seed + i) for i in range(4)]
        self.failure_rate = rng.choice([0, 0.03, 0.15])
        self.oracle = Oracle(seed=seed) if seed % 2 else None
        self.drivers = [self._new_driver() for _ in range(2)]
        self.leases, self.lending_rate = [], 0.02
        for driver, peer in zip(self.drivers, self.drivers[::-1], strict=True):
            driver.mover.peers["peer"] = peer
            driver.runner.before_run = lambda plan, driver=driver: self._during_step(driver)
            driver.runner.before_call = lambda: self._maybe_fail(0.2)

    def _new_driver(self):
        rng, size, scale = self.rng, self.block_size, 1 + self.groups.tail_width
        return Driver(
            finishes_late=self.finishes_late,
            block_size=size,
            groups=self.groups,
            drafter=self.oracle,
            num_blocks=self.groups.blocks_to_run(7 * size + 24, size)
            + scale * rng.choice([0, 3, 12]),
            max_num_batched_tokens=rng.choice([size // 2 + 1, 3 * size + 1, 20 * size]),
            max_num_seqs=rng.choice([2, 5, 16]),
            host_blocks=scale * rng.choice([0, 5, 40]),
            eviction=rng.choice(["lru", "adaptive"]),
            enable_prefix_caching=rng.random() < 0.9,
            disk_cache_dir=self.directory,
        )

    def _during_step(self, driver):
        self._maybe_fail(1)
        if self.rng.random() < self.lending_rate:
            hashes = self.rng.choice(list(driver.answers.values())).submission.hashes
            if driver.engine.lend_meanwhile(hashes, answer := Future()):
                lease = answer.result()
                self.leases.append((driver, lease, driver.store.read(lease.tiers, lease.places)))

    def _maybe_fail(self, share):
        if self.rng.random() < share * self.failure_rate:
            raise RuntimeError("injected")

    def submit(self, driver):
        rng, size = self.rng, self.block_size
        prompt = rng.choice(self.prefixes)[: rng.choice([size, 2 * size + 1, 9999, 9999])]
        prompt = prompt + tokens(rng.choice([0, 0, 1, size - 1, size]), rng.randrange(3))
        settings = {"max_tokens": rng.choice([0, 1, 5, 24]), "seed": rng.randrange(3)}
        for name, value, chance in [
            ("temperature", 1.0, 0.6),
            ("stop_token_ids", tuple(range(0, 1000, 20)), 0.3),
            ("min_tokens", 3, 0.2),
            ("frequency_penalty", 0.5, 0.1),
            ("repetition_penalty", 1.3, 0.1),
            ("logit_bias", ((7, 1.5), (20, 2.0)), 0.1),
            ("logprobs", rng.randrange(3), 0.15),
            ("prompt_logprobs", rng.randrange(3), 0.1 if size < 256 else 0.02),
        ]:
            if rng.random() < chance:
                settings[name] = value
        caller = {}
        if self.tenants:
            caller = {"tenant": rng.choice(self.tenants), "keeps_nothing": rng.random() < 0.15}
        choices = [Choice(i) for i in range(rng.choice([1, 1, 1, 2, 4]))]
        for i in range(len(choices)):
            if rng.random() < 0.15 and (whole := expected_tokens(prompt, Sampling(**settings), i)):
                choices[i] = Choice(i, tuple(whole[: rng.randrange(len(whole))]))
        source = PullSource("peer", rng.randint(1, 7)) if rng.random() < 0.4 else None
        hint = CacheHint(rng.randrange(4), rng.randrange(8), source)
        answer = driver.submit(
            prompt, choices=choices, batch=rng.random() < 0.3, hint=hint, **caller, **settings
        )
        if self.oracle:
            self.oracle.texts += [prompt + answer.expected(each.index) for each in choices]

    def act(self):
        rng = self.rng
        driver, draw = rng.choice(self.drivers), rng.random()
        unfinished = [answer for answer in driver.answers.values() if answer.open]
        driver.now_s += 0.5
        if draw < 0.12 and len(unfinished) < 12:
            for _ in range(rng.choice([1, 1, 4])):
                self.submit(driver)
        elif 0.12 <= draw < 0.17 and unfinished:
            answer = rng.choice(unfinished)
            driver.cancel(answer, rng.choice([None, *sorted(answer.open)]))
        elif 0.17 <= draw < 0.19 and unfinished:
            lease = driver.engine.lend(rng.choice(unfinished).submission.hashes).result()
            self.leases.append((driver, lease, driver.store.read(lease.tiers, lease.places)))
        elif 0.19 <= draw < 0.21 and self.leases:
            self.give_back()
        elif 0.21 <= draw < 0.215:
            driver.engine.reset_cache()
            driver.read_news()
            assert not driver.index
        elif 0.215 <= draw < 0.24 and self.directory:
            self.damage_a_file() if rng.random() < 0.3 else self.adopt(driver)
        elif 0.24 <= draw < 0.255 and self.tenants:
            self.forget(driver, rng.choice(self.tenants))
        elif draw < 0.45 and driver.mover.jobs:
            driver.mover.finish(rng.randrange(len(driver.mover.jobs)), fail=rng.random() < 0.15)
        else:
            driver.step()

    def forget(self, driver, tenant):
        """The index must lose exactly that tenant's blocks. A first word names one in any group."""
        driver.read_news()
        before = set(driver.index)
        driver.engine.forget(ForgetOrder.of(tenant), Future())
        driver._read(driver.engine.take_output())
        driver.read_news()
        for answer in (answer for each in self.drivers for answer in each.answers.values()):
            words = {name[:1].tobytes() for name in answer.submission.hashes}
            held = {entry for entry in before if entry[0][:8] in words}
            is_forgotten = answer.submission.owner.tenant == number_of(tenant)
            assert held & driver.index == (set() if is_forgotten else held)

    def damage_a_file(self):
        if files := sorted(self.directory.glob("*/*.kv")):
            data = bytearray((file := self.rng.choice(files)).read_bytes())
            data[self.rng.randrange(len(data))] ^= 1
            file.write_bytes(data)

    def adopt(self, driver):
        for prefix in driver.mover.peers["peer"].engine.list_handover_prefixes()[:2]:
            driver.engine.adopt("peer", prefix.hashes, prefix.owner, Future())

    def give_back(self):
        driver, lease, data = self.leases.pop(0)
        now = driver.store.read(lease.tiers, lease.places)
        assert not driver.engine.give_back(lease.id) or (now == data).all()

    def run(self, num_actions):
        for _ in range(num_actions):
            self.act()
        while self.leases:
            self.give_back()
        self.failure_rate = self.lending_rate = 0
        for driver in self.drivers:
            driver.run()
            assert driver.stats.running_blocks == driver.stats.queued_tokens == 0
            for answer in driver.answers.values():
                check_answer(answer)


def check_answer(answer):
    submission, sampling = answer.submission, answer.submission.sampling
    prompt = submission.prompt.tolist()
    assert answer.failure is None or re.search("injected|deleted", answer.failure.message)
    if answer.start is not None:
        counts = dataclasses.astuple(answer.report)
        assert sum(counts) == len(prompt) and min(counts) >= 0
        if sampling.prompt_logprobs is not None:
            expected = expected_logprobs(prompt, 1, sampling.prompt_logprobs)
            np.testing.assert_allclose(answer.start.prompt_logprobs.chosen, expected.chosen, 1e-5)
            np.testing.assert_allclose(answer.start.prompt_logprobs.top, expected.top, 1e-5)
    for choice in submission.choices:
        got, whole = (
            [*choice.generated, *answer.tokens[choice.index]],
            answer.expected(choice.index),
        )
        assert got == (whole if choice.index in answer.ends else whole[: len(got)])
        if sampling.logprobs is not None:
            start = len(prompt) + len(choice.generated)
            expected = expected_logprobs(prompt + got, start, sampling.logprobs)
            ours = answer.logprobs[choice.index]
            np.testing.assert_allclose([each.chosen[0] for each in ours], expected.chosen, 1e-5)
            assert [each.top_ids[0].tolist() for each in ours] == expected.top_ids.tolist()


CASES = [  # block size, seeds that reach every path, and cache groups
    (2, 10, FULL_ONLY),
    (16, 16, FULL_ONLY),
    (256, 6, FULL_ONLY),
    (4, 5, with_window(7, width=2)),
    (4, 5, only_window(9, width=1)),
    (4, 5, with_state(width=3)),
]


@pytest.mark.parametrize(("seed", "finishes_late"), [(1, True), (2, False)])
@pytest.mark.parametrize(("block_size", "groups"), [(size, groups) for size, _, groups in CASES])
def test_no_sequence_reads_an_unwritten_block_and_none_is_lost(
    block_size, groups, seed, finishes_late, caplog
):
    caplog.set_level(logging.CRITICAL, "warmfleet")
    simulation = Simulation(seed, block_size, finishes_late, groups)
    simulation.run(600)
    assert any(driver.stats.generated_tokens for driver in simulation.drivers)


@pytest.mark.slow
@pytest.mark.parametrize("finishes_late", [False, True])
@pytest.mark.parametrize(("block_size", "num_seeds", "groups"), CASES)
def test_the_same_holds_over_enough_seeds_to_reach_every_path(
    block_size, num_seeds, groups, finishes_late, caplog
):
    caplog.set_level(logging.CRITICAL, "warmfleet")
    drivers = []
    for seed in range(num_seeds):
        simulation = Simulation(seed, block_size, finishes_late, groups)
        simulation.run(600)
        drivers += simulation.drivers
    # The chaos has to reach every path that it is meant to test.
    answers = [answer for driver in drivers for answer in driver.answers.values()]
    reports = [answer.report for answer in answers if answer.start]
    assert any(answer.failure for answer in answers)
    assert any(driver.runner.num_overlapped for driver in drivers) == finishes_late
    for name in ("hit_local", "hit_host", "hit_peer"):
        assert any(getattr(report, name) for report in reports), name
    for name in ("preemptions", "evictions", "host_evictions", "failed_pulls"):
        assert any(getattr(driver.stats, name) for driver in drivers), name
    assert any(0 < each.stats.accepted_tokens < each.stats.drafted_tokens for each in drivers)


@pytest.mark.parametrize(
    "groups",
    [
        FULL_ONLY,
        with_window(7, width=2),
        only_window(9, width=1),
        with_state(width=3),
    ],
)
def test_a_shared_disk_with_damage_and_handovers_changes_no_answer(groups, tmp_path, caplog):
    caplog.set_level(logging.CRITICAL, "warmfleet")
    drivers = []
    for seed in range(2):
        simulation = Simulation(seed, 4, seed % 2 == 0, groups, tmp_path / str(seed))
        simulation.run(300)
        drivers += simulation.drivers
    for name in ("disk_read_blocks", "failed_disk_writes", "adopted_blocks"):
        assert any(getattr(driver.stats, name) for driver in drivers), name


@pytest.mark.parametrize("seeds", [[1], pytest.param(range(2, 5), marks=pytest.mark.slow)])
@pytest.mark.parametrize("groups", [groups for _, _, groups in CASES[2:]])
def test_tenants_that_share_and_are_forgotten_change_no_answer(groups, seeds, tmp_path, caplog):
    caplog.set_level(logging.CRITICAL, "warmfleet")
    for seed in seeds:
        simulation = Simulation(seed, 4, seed % 3 > 0, groups, tmp_path / str(seed), ["a", "b"])
        simulation.run(400)
        for driver in simulation.drivers:
            assert number_of("") not in driver.stats.blocks_by_tenant, "a block lacks its owner"
            driver.forget(ForgetOrder())
            driver.run()
            assert driver.stats.free_blocks == driver.runner.info.num_blocks
        assert not list(simulation.directory.glob("*/*"))
