"""More adapters than LoRA slots. The fake model fails on any read of another adapter's data."""

import random

import pytest

from support.engines import Driver, tokens, with_state
from support.fake_runner import fake_adapter
from warmfleet.core.spec import FULL_ONLY
from warmfleet.workers.scheduler.lora_slots import PATIENCE_S

PROMPT = tokens(40)
ONLINE_S, BATCH_S = PATIENCE_S.values()


def start(max_loras=1, **options):
    driver = Driver(max_loras=max_loras, speculation=options.pop("speculation", "off"), **options)
    for number in range(1, 6):
        driver.engine.add_adapter(fake_adapter(number))
    return driver


def steps(driver, count):
    for _ in range(count):
        driver.step()


def test_adapters_share_a_step_and_no_block_in_any_tier(tmp_path):
    driver = start(2, num_blocks=9, host_blocks=4, disk_cache_dir=tmp_path)
    first = [driver.submit(PROMPT, adapter=adapter) for adapter in ("", "1", "2")]
    driver.run()
    assert driver.runner.step_sizes[0] == 3 * len(PROMPT)
    assert len({tuple(answer.tokens[0]) for answer in first}) == 3
    first += [driver.generate(PROMPT, adapter=adapter) for adapter in "345"]
    again = [driver.generate(PROMPT, adapter=adapter) for adapter in ("5", "4", "3", "2", "1", "")]
    assert all(answer.is_right for answer in first + again)
    assert [answer.report.num_cached_tokens for answer in first + again] == [0] * 6 + [32] * 6
    assert all(sum(getattr(a.report, f"hit_{tier}") for a in again) for tier in ("local", "disk"))


def test_a_slot_keeps_its_adapter_until_another_needs_it():
    driver = start(2)
    for adapter in "12131":
        assert driver.generate(PROMPT, adapter=adapter).is_right
    stats = driver.stats
    assert (set(stats.adapters), stats.adapter_loads, stats.idle_adapter_slots) == (
        {"1", "3"},
        3,
        2,
    )


def test_a_request_that_waits_for_a_slot_holds_nobody_up_and_then_has_its_turn():
    driver = start()
    running = driver.submit(PROMPT, 30, adapter="1")
    driver.step()
    waiting = driver.submit(tokens(9, 1), adapter="2")
    passing = [driver.submit(tokens(9, 2), adapter=adapter) for adapter in ("", "1")]
    steps(driver, 6)
    assert all(each.is_right for each in passing) and not waiting.start
    assert (driver.stats.num_waiting, driver.stats.idle_adapter_slots) == (1, 0)

    driver.now_s += ONLINE_S
    late, plain = driver.submit(tokens(9, 3), 30, adapter="1"), driver.submit(tokens(9, 4))
    while not waiting.ends:
        driver.step()
    assert running.is_right and waiting.is_right and plain.is_right and not late.tokens
    driver.run()
    assert late.is_right


def test_a_closed_slot_opens_again_when_the_one_who_waited_leaves():
    driver = start()
    running, waiting = (driver.submit(PROMPT, 30, adapter=adapter) for adapter in "12")
    steps(driver, 2)
    driver.now_s += ONLINE_S
    late = driver.submit(tokens(9), adapter="1")
    steps(driver, 2)
    assert not late.start
    driver.cancel(waiting)
    steps(driver, 5)
    assert late.is_right and not running.ends


@pytest.mark.parametrize("finishes_late", [False, True])
def test_batch_work_gives_its_slot_to_an_online_request_and_never_closes_one_to_it(finishes_late):
    driver = start(finishes_late=finishes_late)
    batch = driver.submit(PROMPT, 30, n=2, adapter="1", batch=True)
    steps(driver, 4)
    online = driver.submit(tokens(9), 20, adapter="2")
    steps(driver, 5)
    assert online.tokens and driver.stats.preemptions == 2
    driver.now_s += BATCH_S
    later = driver.submit(tokens(9, 1), adapter="2")
    steps(driver, 7)
    assert later.is_right and not online.ends
    driver.run()
    assert batch.is_right and online.is_right


def test_an_adapter_is_dropped_only_once_its_requests_have_ended():
    driver = start()
    begun = [driver.submit(PROMPT, 9, adapter=adapter) for adapter in "12"]
    steps(driver, 2)
    assert driver.engine.keep_adapters({"3"}) == {"1", "2"}
    driver.run()
    assert all(each.is_right for each in begun) and not driver.engine.keep_adapters({"3"})
    assert driver.generate(PROMPT, adapter="2").failure.invalid_field == "model"
    assert driver.generate(PROMPT, adapter="3").is_right


def test_a_slot_that_could_not_be_filled_is_filled_again():
    driver, faults = start(), [MemoryError()]
    load = driver.runner.load_adapter

    def load_once_badly(lora_slot, adapter):
        load(lora_slot, fake_adapter(9) if faults else adapter)
        if faults:
            raise faults.pop()

    driver.runner.load_adapter = load_once_badly
    assert driver.generate(PROMPT, adapter="1").is_right


@pytest.mark.parametrize("seed", range(12))
def test_every_request_gets_its_own_adapters_tokens_whatever_the_traffic(seed):
    rng = random.Random(seed)
    driver = start(
        rng.choice([1, 2, 3]),
        num_blocks=48,
        block_size=4,
        max_num_seqs=6,
        max_num_batched_tokens=24,
        host_blocks=rng.choice([0, 16]),
        finishes_late=bool(seed % 2),
        groups=with_state(width=1) if seed % 3 == 0 else FULL_ONLY,
        speculation="auto",
    )
    answers, cancelled = [], []
    for _ in range(90):
        driver.now_s += rng.choice([0, 0.3, 0.3, 12])
        if rng.random() < 0.35:
            prompt = PROMPT[: rng.choice([1, 12, 20])] + tokens(rng.randrange(6), rng.randrange(3))
            settings = {"n": rng.choice([1, 1, 3]), "batch": rng.random() < 0.3, "temperature": 1}
            adapter = rng.choice(["", *"12345"])
            answers.append(driver.submit(prompt, rng.randrange(1, 16), adapter=adapter, **settings))
        if answers and rng.random() < 0.05:
            cancelled.append(answers.pop(rng.randrange(len(answers))))
            driver.cancel(cancelled[-1])
        driver.step()
        driver.mover.finish_all()
    driver.run()
    assert all(answer.is_right for answer in answers)
    assert driver.stats.idle_adapter_slots == driver.runner.info.adapters.num_slots
