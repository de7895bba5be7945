import json
import math
from dataclasses import fields, replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmfleet import InvalidRequestError, SamplingParams
from warmfleet import StructuredOutputsParams as Constraint
from warmfleet.api import limits
from warmfleet.api.request import Chat, Request
from warmfleet.core.options import PromptOptions
from warmfleet.frontend.prepare import Preparer
from warmfleet.models import open_checkpoint

VOCABULARY = 49152
EOS = 2


@pytest.fixture(scope="module")
def preparer(tiny_model):
    return Preparer(open_checkpoint(tiny_model), max_model_len=128)


def sampling(preparer, prompt="Hi", **params):
    return preparer.prepare(Request(prompt, SamplingParams(**params))).sampling


def refusal(preparer, prompt="Hi", **params):
    with pytest.raises(InvalidRequestError) as caught:
        sampling(preparer, prompt, **params)
    return caught.value


@pytest.mark.parametrize(
    ("field", "values"),
    {
        "n": [0, limits.MAX_CHOICES + 1, 1.0, True, "2"],
        "max_tokens": [-1, 128, 2**70, 1.5],
        "min_tokens": [-1, 17],
        "temperature": [math.nan, -0.1, math.inf, 10**400, "0", True],
        "top_p": [-0.1, 1.1, math.nan],
        "top_k": [-2, 0.5],
        "min_p": [-0.1, 1.1],
        "seed": [2**64, -(2**63) - 1, 0.5],
        "presence_penalty": [2.1],
        "frequency_penalty": [-2.1],
        "repetition_penalty": [0, 1e30],
        "logit_bias": [{-1: 1}, {VOCABULARY: 1}, {1: math.nan}, {1: 101}, {"x": 1}, [1]],
        "stop": ["", ["a", ""], ["a"] * 65, "a" * 1025, [1], "\ud800", 3],
        "stop_token_ids": [[-1], [VOCABULARY], [2**80], [1.0], 1, [1] * 1025],
        "logprobs": [-1, 21, True],
        "prompt_logprobs": [-1, 21],
        "echo": ["yes"],
        "cache_salt": [1, "\ud800", "s" * 1025],
        "structured_outputs": [{}, Constraint(), Constraint(regex="a", choice=["a"])],
    }.items(),
)
def test_a_wrong_parameter_is_refused_by_name(preparer, field, values):
    assert [refusal(preparer, **{field: value}).field for value in values] == [field] * len(values)


@pytest.mark.parametrize(
    "prompt", ["", [], "a\ud800", [-1], [VOCABULARY], [2**70], [1.0], [True], [[1]], None, b"Hi"]
)
def test_a_wrong_prompt_is_refused(preparer, prompt):
    assert refusal(preparer, prompt).field == "prompt"


def test_a_prompt_past_the_context_is_refused_with_both_numbers(preparer):
    assert "maximum context length is 128 tokens, but the prompt has 129" in str(
        refusal(preparer, [5] * 129)
    )
    assert "no room" in str(refusal(preparer, [5] * 128, max_tokens=None))
    assert sampling(preparer, [5] * 128, max_tokens=0).max_tokens == 0
    assert sampling(preparer, [5] * 100, max_tokens=None).max_tokens == 28
    fitted = Request([5] * 100, SamplingParams(max_tokens=999), fit_max_tokens=True)
    assert preparer.prepare(fitted).sampling.max_tokens == 28


def test_what_is_past_a_limit_is_refused_before_tokenising(preparer, monkeypatch):
    monkeypatch.setattr(preparer.tokenizer, "encode_each", lambda *_: pytest.fail("tokenised"))
    text = "a" * (128 * limits.MAX_CHARS_PER_TOKEN + 1)
    assert "4096" in str(refusal(preparer, text))
    assert "4096" in str(refusal(preparer, Chat([{"role": "user", "content": text}])))
    assert refusal(preparer, n=1000).field == "n"
    assert preparer.is_quick(Request(text))


def test_unset_parameters_come_from_the_model_and_zero_counts_as_set(tiny_model):
    defaults = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "repetition_penalty": 1.1}
    preparer = Preparer(replace(open_checkpoint(tiny_model), generation_keys=defaults))
    unset = sampling(preparer)
    assert {name: getattr(unset, name) for name in defaults} == defaults
    assert sampling(preparer, top_k=0).top_k == sampling(preparer, top_k=-1).top_k == 0
    assert sampling(preparer, temperature=0).temperature == 0


def test_a_seed_is_drawn_only_when_none_is_given(preparer):
    assert len({sampling(preparer, seed=seed).seed for seed in (None, None, -1, -1)}) == 4
    given_seeds = [0, np.int64(7), 2**64 - 1, -2]
    assert [sampling(preparer, seed=s).seed for s in given_seeds] == [0, 7, 2**64 - 1, 2**64 - 2]


def test_the_end_of_the_sequence_stops_unless_it_is_ignored(preparer):
    assert sampling(preparer, stop_token_ids=[9]).stop_token_ids == (EOS, 9)
    assert sampling(preparer, stop_token_ids={9}, ignore_eos=True).stop_token_ids == (9,)


def test_the_tokenizer_adds_the_end_of_turn_that_a_config_lacks(tiny_model):
    assert Preparer(replace(open_checkpoint(tiny_model), eos_token_ids=(0,))).eos_token_ids == (
        0,
        EOS,
    )


def test_logit_bias_takes_the_keys_of_json(preparer):
    assert sampling(preparer, logit_bias={"7": -100, 8: 0.5}).logit_bias == ((7, -100), (8, 0.5))


def test_a_parameter_that_is_not_implemented_is_refused_unless_it_asks_for_nothing():
    assert SamplingParams(n=2, best_of=2, use_beam_search=False, bad_words=[]).n == 2
    for name, value in [("best_of", 3), ("use_beam_search", True), ("logits_processors", [len])]:
        with pytest.raises(InvalidRequestError, match=f"{name}: is not implemented"):
            SamplingParams(**{name: value})
    with pytest.raises(InvalidRequestError, match="did you mean 'temperature'"):
        SamplingParams(temprature=0)


def reference_chain(length, levels=1):
    def link(index):
        schema = {"$ref": f"#/$defs/{index}"}
        for _ in range(levels):
            schema = {"items": schema}
        return schema

    links = {str(index): link(index + 1) for index in range(length)}
    return {"$ref": "#/$defs/0", "$defs": {**links, str(length): {"type": "null"}}}


def wide_object(width, name="p"):
    return {"type": "object", "properties": {f"{name}{i}": {} for i in range(width)}}


@pytest.mark.parametrize(
    ("constraint", "problem"),
    [
        (Constraint(json="{"), "not valid JSON"),
        (Constraint(json="[" * 100_000), "not valid JSON"),
        (Constraint(json="[]"), "must be a JSON object"),
        (Constraint(json={"const": math.nan}), "not JSON"),
        (Constraint(json={"const": "a" * 2**18}), "characters"),
        (Constraint(json=reference_chain(1, levels=64)), "64 levels"),
        (Constraint(json=reference_chain(1000, levels=3)), "depths of its $refs"),
        (Constraint(json=wide_object(1025)), "1024 entries"),
        (Constraint(json={"anyOf": [wide_object(1000)] * 5}), "4096 properties"),
        (Constraint(json={"enum": [[0] * 100] * 200}), "16384 values"),
        (Constraint(json={"pattern": "a?" * 1025}), "2048 characters"),
        (Constraint(json={"patternProperties": wide_object(17)["properties"]}), "16 pattern"),
        (Constraint(json={"type": "array", "uniqueItems": True}), "uniqueItems"),
        (Constraint(json={"$ref": "other.json"}), "cannot be enforced"),
        (Constraint(regex="(a"), "unclosed group"),
        (Constraint(regex="a" * 2049), "2048"),
        (Constraint(choice=[]), "empty"),
        (Constraint(choice="yes"), "list"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_constraint_that_cannot_be_enforced_is_refused_with_the_cause(
    preparer, constraint, problem
):
    error = refusal(preparer, structured_outputs=constraint)
    assert error.field.startswith("structured_outputs.")
    assert problem in error.problem


def test_a_grammar_that_nests_too_deeply_is_refused(preparer):
    chain = "".join(f'a{i}: "x" a{i + 1}\n' for i in range(1000))
    constraint = Constraint(grammar=f'start: a0\n{chain}a1000: "y"')
    assert "nests too deeply" in refusal(preparer, structured_outputs=constraint).problem


def test_truncating_to_what_fits_leaves_room_for_the_answer(preparer):
    params = SamplingParams(truncate_prompt_tokens=-1, max_tokens=10)
    prepared = preparer.prepare(Request([5] * 10**4 + [6], params))
    assert (len(prepared.tokens), prepared.tokens[-1]) == (preparer.max_model_len - 10, 6)


def test_the_deepest_schemas_within_the_limits_compile(preparer):
    recursive = {"type": "object", "properties": {f"k{i}": {"$ref": "#"} for i in range(500)}}
    for schema in (reference_chain(16, levels=58), json.dumps(reference_chain(250)), recursive):
        assert sampling(preparer, structured_outputs=Constraint(json=schema)).grammar


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=5,
)
MESSAGE = st.fixed_dictionaries(
    {"role": st.just("user") | JSON},
    optional={
        "content": JSON | st.lists(st.fixed_dictionaries({"type": st.just("text"), "text": JSON})),
        "tool_calls": JSON | st.lists(st.fixed_dictionaries({"function": JSON}), max_size=2),
    },
)


@settings(max_examples=120)
@given(
    st.just("Hi") | JSON | st.builds(Chat, st.lists(MESSAGE, max_size=2) | JSON, st.none() | JSON),
    st.dictionaries(st.sampled_from([f.name for f in fields(SamplingParams)]), JSON, max_size=2),
)
def test_any_json_is_either_prepared_within_the_context_or_refused(preparer, prompt, params):
    request = Request(prompt, SamplingParams(**params))
    try:
        preparer.is_quick(request)
        prepared = preparer.prepare(request)
    except InvalidRequestError:
        return
    assert 0 < len(prepared.tokens) <= 128 - prepared.sampling.max_tokens


def test_the_operators_seed_gives_unseeded_requests_the_same_seeds_on_every_run(tiny_model):
    def seeds(**options):
        preparer = Preparer(open_checkpoint(tiny_model), PromptOptions(**options))
        return [preparer.prepare(Request([1, 2])).sampling.seed for _ in range(2)]

    first, second = seeds(seed=7)
    assert first != second and seeds(seed=7) == [first, second] != seeds()


def test_the_operator_sets_the_limit_on_alternatives(tiny_model):
    preparer = Preparer(open_checkpoint(tiny_model), PromptOptions(max_logprobs=50))
    assert preparer.prepare(Request([1, 2], SamplingParams(logprobs=50))).sampling.logprobs == 50
    with pytest.raises(InvalidRequestError, match="prompt_logprobs: must be from 0 to 50"):
        preparer.prepare(Request([1, 2], SamplingParams(prompt_logprobs=51)))
