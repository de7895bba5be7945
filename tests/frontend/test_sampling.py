"""A model's generation config, from its file to the tokens of an answer."""

import copy
import json
import math
import shutil
import threading
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch
import transformers

from support.engines import Driver
from support.stepping import small_options
from warmfleet import InvalidRequestError, SamplingParams
from warmfleet.api.request import Request
from warmfleet.frontend.prepare import Preparer
from warmfleet.models import open_checkpoint
from warmfleet.workers.engine.grammar import Grammars
from warmfleet.workers.start.build import build_runner

PROMPT = [504, 3575, 282, 4649, 314]
NUM_TOKENS = 8


@pytest.fixture(scope="module")
def prepare(tiny_model):
    checkpoint = open_checkpoint(tiny_model)
    plain = Preparer(checkpoint, max_model_len=128)

    def prepare(keys, **params):
        preparer = copy.copy(plain)  # Loading the tokenizer again would take most of the time.
        preparer.generation = replace(checkpoint, generation_keys=keys).generation_settings()
        preparer.eos_token_ids = preparer.generation.eos_token_ids
        return preparer.prepare(Request(PROMPT, SamplingParams(**params)))

    return prepare


@pytest.fixture(scope="module")
def our_answer(tiny_model, prepare):
    runner = build_runner(small_options(tiny_model, device="cpu"))
    driver = Driver(runner, grammars=Grammars(Path(tiny_model), 49152, [2]))

    def answer(keys):
        sampling = prepare(keys, max_tokens=None).sampling
        compiled = threading.Event()
        driver.engine.wake = compiled.set
        submitted = driver.submit(PROMPT, **asdict(sampling))
        assert not sampling.has_token_rules or compiled.wait(60)
        driver.run()
        return submitted.tokens[0]

    return answer


@pytest.fixture(scope="module")
def their_answer(tiny_model):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)

    def answer(keys):
        model.generation_config = transformers.GenerationConfig(**keys)
        return model.generate(torch.tensor([PROMPT]))[0, len(PROMPT) :].tolist()

    return answer


# Each case makes its keys from the tokens that the model gives without them.
CASES = {
    "suppress_tokens": lambda usual: {"suppress_tokens": [usual[2], 10**6]},
    "begin_suppress_tokens": lambda usual: {"begin_suppress_tokens": usual[:1]},
    "a bad token": lambda usual: {"bad_words_ids": [usual[3:4]]},
    "a bad word": lambda usual: {"bad_words_ids": [usual[1:4]]},
    "a bad word that begins in the prompt": lambda usual: {
        "bad_words_ids": [PROMPT[-2:] + usual[:2]]
    },
    "a bad word that is the stop token": lambda usual: {
        "bad_words_ids": [usual[2:3], [7]],
        "eos_token_id": usual[2],
    },
    "min_new_tokens": lambda usual: {"eos_token_id": usual[2], "min_new_tokens": 3},
    "min_length": lambda usual: {"eos_token_id": usual[2], "min_length": len(PROMPT) + 3},
    "min_length, just met": lambda usual: {"eos_token_id": usual[2], "min_length": len(PROMPT) + 2},
    "max_new_tokens": lambda usual: {"max_new_tokens": 3},
}


@pytest.mark.parametrize("case", CASES)
def test_an_answer_is_the_one_that_transformers_generates(case, our_answer, their_answer):
    greedy = {"do_sample": False, "max_new_tokens": NUM_TOKENS}
    usual = their_answer(greedy)
    keys = greedy | CASES[case](usual)
    assert our_answer(keys) == their_answer(keys) != usual


def test_a_token_that_may_not_open_an_answer_may_come_later(our_answer):
    greedy = {"do_sample": False, "max_new_tokens": NUM_TOKENS}
    usual = our_answer(greedy)
    assert our_answer(greedy | {"begin_suppress_tokens": usual[1:]}) == usual


def test_the_file_reaches_every_request(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [9]}))
    request = Request("Hi", SamplingParams(logit_bias={8: 1, 9: 100}))
    sampling = Preparer(open_checkpoint(str(folder))).prepare(request).sampling
    assert dict(sampling.logit_bias) == {8: 1, 9: -math.inf}


def test_a_request_beats_the_models_defaults(prepare):
    keys = {"do_sample": False, "max_new_tokens": 4, "min_new_tokens": 3, "stop_strings": "\n"}
    assert prepare(keys).params.stop == ("\n",)
    prepared = prepare(keys, temperature=0.5, max_tokens=9, min_tokens=1, stop="END")
    sampling = prepared.sampling
    assert (sampling.temperature, sampling.max_tokens, sampling.min_tokens) == (0.5, 9, 1)
    assert prepared.params.stop == ("END",)
    assert prepare(keys, max_tokens=2).sampling.min_tokens == 2


def test_a_request_that_cannot_follow_the_models_rules_is_refused(prepare):
    with pytest.raises(InvalidRequestError, match=r"allowed_token_ids.*suppresses"):
        prepare({"suppress_tokens": [8, 9]}, allowed_token_ids=[9])
    with pytest.raises(InvalidRequestError, match=r"detokenize.*stop_strings"):
        prepare({"stop_strings": ["\n"]}, detokenize=False)
