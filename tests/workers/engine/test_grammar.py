import json
import re
import threading
from pathlib import Path

import pytest
from llguidance import LLMatcher
from tokenizers import Tokenizer

from support.engines import Driver, tokens
from support.fake_runner import FakeRunner
from warmfleet.messages.generation import Choice, EndReason
from warmfleet.workers.engine.grammar import Grammars

VOCAB_SIZE, EOS = 49152 + 64, 2  # models often pad the tokenizer's vocabulary
DIGITS = LLMatcher.grammar_from_regex(r"[0-9]{3}-[a-f]{8}")


@pytest.fixture(scope="module")
def grammars(real_model):
    return Grammars(Path(real_model), VOCAB_SIZE, [EOS])


@pytest.fixture(scope="module")
def decode(real_model):
    return Tokenizer.from_file(f"{real_model}/tokenizer.json").decode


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


def test_a_resumed_choice_takes_up_its_place_in_the_grammar(driver):
    whole = constrained(driver, DIGITS)
    driver.run()
    resumed = constrained(driver, DIGITS, choices=[Choice(0, tuple(whole.tokens[0][:4]))])
    driver.run()
    assert resumed.tokens[0] == whole.tokens[0][4:]


def test_a_grammar_that_may_end_anywhere_ends_at_the_end_of_sequence_token(driver, decode):
    grammar = LLMatcher.grammar_from_regex("[0-9]+")
    answer = constrained(driver, grammar, logit_bias=((EOS, 100.0),), min_tokens=3)
    driver.run()
    assert answer.tokens[0][3:] == [EOS] and decode(answer.tokens[0]).isdigit()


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
