import itertools
import json
import re
import threading
from types import SimpleNamespace

import pytest
from llguidance import LLMatcher
from tokenizers import AddedToken, Tokenizer

from support.engines import Driver, Oracle, tokens
from support.fake_runner import FakeRunner
from warmfleet.wire.generation import Choice, EndReason
from warmfleet.workers.engine import grammar as grammar_module
from warmfleet.workers.engine.grammar import Grammars, GrammarState

VOCAB_SIZE, EOS = 49152 + 64, 2  # models often pad the tokenizer's vocabulary
DIGITS = LLMatcher.grammar_from_regex(r"[0-9]{3}-[a-f]{8}")


@pytest.fixture(scope="module")
def tokenizer(real_model):
    tokenizer = Tokenizer.from_file(f"{real_model}/tokenizer.json")
    tokenizer.add_tokens(["<think>", AddedToken("<trim>", lstrip=True)])
    tokenizer.add_tokens([f"<more{i}>" for i in range(64)])  # The last two are past the model's.
    return tokenizer


@pytest.fixture(scope="module")
def grammars(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer.save(str(folder / "tokenizer.json"))
    return Grammars(folder, VOCAB_SIZE, [EOS])


@pytest.fixture(scope="module")
def decode(tokenizer):
    return tokenizer.decode


@pytest.fixture(params=[False, True], ids=["at once", "late"])
def driver(grammars, request):
    return Driver(FakeRunner(vocab_size=VOCAB_SIZE, finishes_late=request.param), grammars=grammars)


def constrained(driver, grammar, **settings):
    compiled = threading.Event()
    driver.engine.wake = compiled.set
    settings = {"temperature": 1.0, "stop_token_ids": (EOS,)} | settings
    answer = driver.submit(tokens(10), 60, grammar=grammar, **settings)
    assert compiled.wait(30)
    return answer


@pytest.mark.parametrize("finishes_late", [False, True])
def test_drafts_change_no_constrained_answer(grammars, tokenizer, finishes_late):
    digits = tuple(tokenizer.token_to_id(str(digit)) for digit in range(10))
    cases = [
        {"grammar": LLMatcher.grammar_from_regex(r"([0-9]{3}-[a-f]{2} ){4}"), "n": 2},
        {"grammar": DIGITS, "frequency_penalty": 2.0},
        {"grammar": None, "allowed_token_ids": digits[:3], "bad_words": (digits[:2], digits[1:3])},
    ]
    oracle, answers = Oracle(), []
    for options in ({"speculation": "off"}, {"drafter": oracle}):
        runner = FakeRunner(vocab_size=VOCAB_SIZE, finishes_late=finishes_late)
        driver = Driver(runner, grammars=grammars, **options)
        answers.append([constrained(driver, **case) for case in cases])
        driver.run()
        oracle.texts = [tokens(10) + text for each in answers[0] for text in each.tokens.values()]
    for plain, drafted in zip(*answers, strict=True):
        assert (drafted.tokens, drafted.ends) == (plain.tokens, plain.ends) and plain.ends
    assert 20 < driver.stats.accepted_tokens < driver.stats.drafted_tokens


def test_each_choice_follows_the_grammar_and_stops_at_its_end(driver, decode):
    schema = {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "type": "object"}
    compact = {"whitespace_flexible": False}
    grammar = LLMatcher.grammar_from_json_schema(schema | {"additionalProperties": False}, compact)
    objects, codes = constrained(driver, grammar), constrained(driver, DIGITS, n=3)
    driver.run()
    assert isinstance(json.loads(decode(objects.tokens[0]))["ok"], bool)
    texts = {decode(each) for each in codes.tokens.values()}
    assert len(texts) == 3 and all(re.fullmatch(r"\d{3}-[a-f]{8}", text) for text in texts)
    assert {*codes.ends.values(), objects.ends[0]} == {EndReason.STOP}


def test_a_request_with_costly_masks_gives_way_for_as_long_as_they_took(driver, monkeypatch):
    advance = GrammarState.advance

    def slowly(state, token_id):
        is_complete = advance(state, token_id)
        state.cost_s = 0.25
        return is_complete

    monkeypatch.setattr(GrammarState, "advance", slowly)
    costly, plain = constrained(driver, DIGITS, n=2), driver.submit(tokens(5), 12)
    while plain.open:
        driver.now_s += 0.1
        driver.step()
    assert 2 <= len(costly.tokens[0]) <= 4
    driver.run()  # Alone, it does not wait for the clock.
    assert set(costly.ends.values()) == {EndReason.STOP}


def test_a_resumed_choice_takes_up_its_place_in_the_grammar(driver):
    whole = constrained(driver, DIGITS)
    driver.run()
    resumed = constrained(driver, DIGITS, choices=[Choice(0, tuple(whole.tokens[0][:4]))])
    driver.run()
    assert resumed.tokens[0] == whole.tokens[0][4:]


@pytest.mark.parametrize("end", [EOS, 0, 31], ids=["the checkpoint's", "the template's", "any"])
def test_a_grammar_that_may_end_anywhere_ends_at_any_of_the_gateway_s_ends(driver, decode, end):
    grammar, ends = LLMatcher.grammar_from_regex("[0-9]{2,}"), (EOS, 0, 31)
    for least in (0, 3):
        settings = {"logit_bias": ((end, 100.0),), "min_tokens": least, "stop_token_ids": ends}
        answer = constrained(driver, grammar, **settings)
        driver.run()
        *digits, last = answer.tokens[0]
        assert (len(digits), last, answer.ends[0]) == (max(least, 2), end, EndReason.STOP)
        assert decode(digits).isdigit()


@pytest.mark.parametrize("text", ["<think>", "a <think>b", "a<|im_end|>b", "a <trim>", "<more63>"])
def test_a_grammar_may_ask_for_the_text_of_an_added_token(driver, tokenizer, text):
    answer = constrained(driver, LLMatcher.grammar_from_json_schema({"const": text}))
    driver.run()
    assert json.loads(tokenizer.decode(answer.tokens[0], skip_special_tokens=True)) == text
    assert (tokenizer.token_to_id("<think>") in answer.tokens[0]) == ("<think>" in text)


def test_masks_that_take_too_long_fail_their_request_alone(driver, monkeypatch):
    clock = SimpleNamespace(thread_time=itertools.count(0, 0.02).__next__)  # 20 ms a mask
    monkeypatch.setattr(grammar_module, "time", clock)
    grammar = LLMatcher.grammar_from_regex("[0-9]{50}")
    one, four = constrained(driver, grammar), constrained(driver, grammar, n=4)
    driver.run()
    assert len(one.tokens[0]) == 50
    assert "8.7 ms a token" in four.failure.message and 5 < len(four.tokens[0]) < 15


def test_a_slow_grammar_holds_up_only_those_who_wait_for_it(driver, grammars, monkeypatch):
    release, compile_now = threading.Event(), grammars.compile

    def compile_late(submission):
        assert submission.sampling.grammar == DIGITS or release.wait(30)
        return compile_now(submission)

    monkeypatch.setattr(grammars, "compile", compile_late)
    slow = driver.submit(tokens(10), 60, grammar=LLMatcher.grammar_from_regex("17"))
    quick = constrained(driver, DIGITS)
    while not quick.ends:
        driver.step()
    assert slow.start is None
    release.set()


@pytest.mark.parametrize(
    ("grammar", "generated"), [("start: nothing", ()), ("{", ()), (DIGITS, (5000,))]
)
def test_a_bad_grammar_fails_alone(driver, grammar, generated):
    bad = constrained(driver, grammar, choices=[Choice(0, generated)])
    good = constrained(driver, DIGITS)
    driver.run()
    assert bad.failure.invalid_field == "structured_outputs" and good.ends


def test_a_grammar_with_no_token_left_fails_alone(driver):
    seven = LLMatcher.grammar_from_regex("17")
    free = constrained(driver, seven)
    driver.run()
    bad = constrained(driver, seven, stop_token_ids=(free.tokens[0][1],), min_tokens=5)
    good = constrained(driver, DIGITS)
    driver.run()
    assert bad.failure.invalid_field == "structured_outputs" and good.ends


def test_a_request_can_be_cancelled_while_its_grammar_compiles(driver):
    whole, part = constrained(driver, DIGITS), constrained(driver, DIGITS, n=2)
    assert driver.stats.num_waiting == 3
    driver.cancel(whole)
    driver.cancel(part, 0)
    driver.run()
    assert whole.start is None and set(part.ends) == {1}
