"""Drafts change no answer. `test_simulation.py` also runs them under chaos."""

import dataclasses

import numpy as np
import pytest

from support.engines import Driver, Oracle, tokens, with_state, with_window
from support.fake_runner import FakeRunner, expected_tokens
from warmfleet.core.spec import FULL_ONLY, Numerics
from warmfleet.wire.generation import Sampling
from warmfleet.workers.scheduler.drafter import GUESSED_TOKENS, NO_SCOPE, SuffixDrafter
from warmfleet.workers.scheduler.edits import Edits

PROMPT = tokens(20)


def guess(drafter, text, row=0):
    table = np.zeros((2, 512), np.int32)
    table[row, : len(text)] = text
    found = drafter.guess(table, np.array([row], np.int32), np.array([len(text)], np.int32))
    return found.token_ids[0][found.chances[0] > 0].tolist(), found.chances[0]


def new_drafter(scope=NO_SCOPE, **sizes):
    drafter = SuffixDrafter(2, 1, **sizes)
    drafter.begin(0, scope)
    return drafter


def test_the_longest_suffix_wins_over_the_latest():
    common, first, second = tokens(10, 1), tokens(20, 2), tokens(20, 3)
    text = common + first + common[-3:] + second + common
    assert guess(new_drafter(), text)[0] == first[:GUESSED_TOKENS]
    assert guess(new_drafter(), tokens(30))[0] == []
    assert guess(new_drafter(), [5, 1, 2, 3, 1, 2])[0] == ([3, 1, 2] * 6)[:GUESSED_TOKENS]


def test_a_guess_is_what_followed_some_earlier_match_of_its_own_scope():
    rng, drafter, earlier = np.random.default_rng(0), new_drafter(memory_tokens=512), {}
    num_from_earlier = 0
    for _ in range(150):
        scope, text = int(rng.integers(3)), rng.integers(0, 5, rng.integers(3, 40)).tolist()
        drafter.begin(0, scope)
        for length in range(1, len(text), 3):
            own = text[:length]
            if guessed := guess(drafter, own)[0]:
                run = bytes(own[-2:] + guessed)
                if run not in bytes(own + guessed)[:-1]:
                    assert scope != NO_SCOPE and any(run in each for each in earlier[scope])
                    num_from_earlier += 1
        drafter.end(0, np.array(text, np.int32), 1)
        earlier.setdefault(scope, []).append(bytes(text))
    assert num_from_earlier > 100


def test_chances_follow_what_matches_have_been_worth():
    def chance_after(texts):
        drafter = new_drafter()
        for text in texts:
            drafter.begin(0, NO_SCOPE)
            for length in range(1, len(text)):
                guess(drafter, text[:length])
        drafter.begin(0, NO_SCOPE)
        return guess(drafter, [1, 2, 3, 1, 2])[1][0]

    assert chance_after([[1, 2, 3, 1, 2, 3, 9]] * 40) > 0.9
    assert chance_after([[1, 2, 3, 1, 2, 4, 9]] * 40) < 0.1


@pytest.mark.parametrize("finishes_late", [False, True])
@pytest.mark.parametrize("groups", [FULL_ONLY, with_window(20, width=2), with_state(width=2)])
def test_an_earlier_answer_is_checked_a_block_at_a_time_and_cached(groups, finishes_late):
    driver = Driver(groups=groups, finishes_late=finishes_late)
    driver.generate(PROMPT, 100, salt="ours")
    before = len(driver.runner.step_sizes)
    again = driver.generate(PROMPT, 100, salt="ours")
    assert again.is_right and len(driver.runner.step_sizes) - before < 14
    assert driver.stats.accepted_tokens == driver.stats.drafted_tokens > 85
    follow_up = driver.generate(PROMPT + again.tokens[0] + [1], salt="ours")
    assert follow_up.is_right and follow_up.report.hit_local == 112


@pytest.mark.parametrize(
    ("first", "second", "options"),
    [
        ({"salt": "ours"}, {"salt": "theirs"}, {}),
        ({"salt": "ours"}, {}, {}),
        ({}, {}, {}),
        ({"salt": "ours"}, {"salt": "ours", "states_seed": True}, {}),
        ({"salt": "ours"}, {"salt": "ours"}, {"speculation": "off"}),
        ({"salt": "ours"}, {"salt": "ours"}, {"enable_prefix_caching": False}),
    ],
)
def test_who_gets_no_drafts(first, second, options):
    driver = Driver(**options)
    driver.generate(PROMPT, 40, **first)
    assert driver.generate(PROMPT, 40, **second).is_right
    assert not driver.stats.drafted_tokens


@pytest.mark.parametrize("change", [{"kv_dtype": "float32"}, {"numerics": Numerics(("fake",), "")}])
def test_in_float32_or_on_an_exact_worker_a_stated_seed_gets_drafts(change):
    runner = FakeRunner()
    spec = dataclasses.replace(runner.info.spec, **change)
    runner.info = dataclasses.replace(runner.info, spec=spec)
    driver = Driver(runner)
    for _ in range(2):
        assert driver.generate(PROMPT, 40, salt="ours", states_seed=True, temperature=1.0).is_right
    assert driver.stats.accepted_tokens > 30


def test_a_reset_forgets_earlier_answers_and_running_ones():
    driver = Driver()
    driver.generate(PROMPT, 40, salt="ours")
    driver.submit(PROMPT[1:], 40, salt="ours")
    driver.step()
    driver.engine.reset_cache()
    driver.run()
    driver.generate(PROMPT, 40, salt="ours")
    driver.generate(PROMPT[1:], 40, salt="ours")
    assert not driver.stats.drafted_tokens


@pytest.mark.parametrize("finishes_late", [False, True])
def test_an_answer_ends_at_a_stop_token_or_its_length_inside_a_draft(finishes_late):
    oracle, whole = Oracle(wrong=0), expected_tokens(PROMPT, Sampling(40))
    oracle.texts.append(PROMPT + whole)
    driver = Driver(drafter=oracle, finishes_late=finishes_late)
    for end in range(1, 30):
        assert driver.generate(PROMPT, end).tokens[0] == whole[:end]
        assert driver.generate(PROMPT, 40, stop_token_ids=(whole[end],)).is_right
    assert driver.stats.accepted_tokens > 300


def drafts_per_token(seconds_of, num_seqs=1, **options):
    """Once costs have been learned, where every third token of an earlier answer would be right."""
    driver = Driver(num_blocks=512, drafter=(drafter := Oracle()), **options)
    chances = np.float32(0.33) ** np.arange(1, GUESSED_TOKENS + 1, dtype=np.float32)
    drafter.guess = lambda tokens, rows, lengths: (
        Oracle().guess(tokens, rows, lengths)._replace(chances=np.tile(chances, (len(rows), 1)))
    )

    def pass_time(plan):
        driver.now_s += seconds_of(len(plan.token_ids))

    driver.runner.before_run = pass_time
    driver.generate(PROMPT, 40, n=num_seqs)
    before = driver.stats.drafted_tokens
    driver.generate(PROMPT, 40, n=num_seqs)
    return (driver.stats.drafted_tokens - before) / (40 * num_seqs)


def test_it_drafts_what_the_measured_cost_pays_for():
    assert drafts_per_token(lambda num_tokens: 1.0) > 1
    assert drafts_per_token(lambda num_tokens: float(num_tokens)) < 0.1
    assert drafts_per_token(lambda num_tokens: max(1.0, num_tokens / 8), num_seqs=8) < 0.1
    assert drafts_per_token(lambda num_tokens: 1.0, num_seqs=4, max_num_batched_tokens=4) == 0


def test_edits_along_a_draft_are_those_after_each_token_and_leave_no_trace():
    def nonzero(entries):
        rows = zip(*(column.tolist() for column in entries), strict=True)
        return {row for row in rows if row[1:] != (1.0, 0.0)}

    rng = np.random.default_rng(0)
    for min_tokens in range(8):
        penalties = {"repetition_penalty": 1.5, "frequency_penalty": 0.5, "presence_penalty": 1.0}
        sampling = Sampling(9, min_tokens=min_tokens, stop_token_ids=(3, 9), **penalties)
        prompt, text = np.array([0, 1], np.int32), rng.integers(0, 6, 7).tolist()
        found = Edits(sampling, prompt, text[:2]).along(text[2:])
        for count, entries in enumerate(found, 2):
            assert nonzero(entries) == nonzero(Edits(sampling, prompt, text[:count]).along([])[0])
