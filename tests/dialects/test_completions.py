"""`/v1/completions`, through the official client and a real socket."""

import numpy as np
import openai
import pytest

from support.reference import assert_greedy, reference_logits

# OpenAI has retired its own completions endpoint, and its client says so at each call.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

PROMPT = "The printing press reached Venice in 1469, and within thirty years it had many printers."


@pytest.fixture(scope="module")
def gateway(engine_gateway):
    return engine_gateway


@pytest.fixture
def complete(client):
    def complete(prompt=PROMPT, stream=False, **body):
        body = {"temperature": 0, "max_tokens": 8, "return_token_ids": True, **body}
        return client.completions.create(
            model="tiny", prompt=prompt, stream=stream, extra_body=body
        )

    return complete


def test_greedy_tokens_are_those_of_transformers(complete, tiny_model):
    answer = complete()
    [choice] = answer.choices
    assert_greedy(tiny_model, choice.prompt_token_ids, choice.token_ids)
    assert (answer.object, answer.model, choice.finish_reason) == (
        "text_completion",
        "tiny",
        "length",
    )
    usage = answer.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(choice.prompt_token_ids), 8)
    assert usage.total_tokens == usage.prompt_tokens + 8


def test_a_prompt_is_truncated_to_its_last_tokens(complete):
    whole = complete().choices[0].prompt_token_ids
    for prompt in (PROMPT, whole, [5] * 9000 + whole):
        assert complete(prompt, truncate_prompt_tokens=4).choices[0].prompt_token_ids == whole[-4:]


def test_only_allowed_tokens_are_sampled_also_under_a_grammar(complete, gateway):
    ids = [gateway.frontend.preparer.tokenizer.token_id(piece) for piece in "12a"]
    body = {"allowed_token_ids": ids, "temperature": 900, "seed": 0, "max_tokens": 24}
    assert set(complete(**body).choices[0].token_ids) == set(ids)
    assert set(complete(**body, guided_regex="[0-9]{24}").choices[0].text) == {"1", "2"}
    with pytest.raises(openai.BadRequestError, match="allowed_token_ids: leaves no token"):
        complete(**body, guided_regex="1b")


def test_the_token_that_would_complete_a_bad_word_is_never_sampled(complete, gateway):
    ids = [gateway.frontend.preparer.tokenizer.token_id(piece) for piece in ["1", "2", "Ġthe"]]
    body = {"allowed_token_ids": ids, "temperature": 900, "seed": 0, "max_tokens": 60}
    free, barred = (
        complete(**body, bad_words=words).choices[0].text for words in ([], ["the", "121"])
    )
    assert "121" in free and " the" in free
    assert "121" not in barred and "the" not in barred and "12" in barred


@pytest.mark.parametrize("grammar", ['root ::= "(" root ")" | "x"', 'start: "(" start ")" | "x"'])
def test_a_grammar_is_enforced(complete, grammar):
    body = {"structured_outputs": {"grammar": grammar}, "temperature": 900, "max_tokens": 200}
    for choice in complete(**body, seed=0, n=4).choices:
        depth = choice.text.index("x")
        assert choice.text == "(" * depth + "x" + ")" * depth


def test_a_positive_priority_runs_as_batch_work_and_none_is_refused(complete, gateway):
    for priority, name in [(3, "BATCH"), (0, "ONLINE"), (-1, "ONLINE"), ("high", "ONLINE")]:
        complete(priority=priority, max_tokens=1)
        assert gateway.records[-1].priority.name == name


def test_a_repeated_prompt_reports_its_reuse_unless_the_salt_differs(complete):
    prompt = list(range(100, 140))
    cold, warm, salted = (complete(prompt, cache_salt=salt) for salt in ["a", "a", "b"])
    cached = [answer.usage.prompt_tokens_details.cached_tokens for answer in (cold, warm, salted)]
    assert cached == [0, 32, 0]
    assert warm.cache_report["hit_local"] == 32
    assert sum(warm.cache_report.values()) == 40


def test_a_stream_joins_to_the_whole_answer_and_ends_with_its_usage(complete):
    whole = complete(max_tokens=40)
    *chunks, last = complete(stream=True, max_tokens=40, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text
    assert [t for c in chunks for t in c.choices[0].token_ids] == whole.choices[0].token_ids
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert {chunk.usage for chunk in chunks} == {None}
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert sum(last.cache_report.values()) == last.usage.prompt_tokens


def test_a_stream_without_usage_still_has_a_cache_report_and_no_empty_chunk(complete):
    chunks = list(complete(stream=True))
    assert all(chunk.choices and chunk.usage is None for chunk in chunks)
    assert sum(chunks[-1].cache_report.values()) == len(chunks[0].choices[0].prompt_token_ids)


@pytest.mark.parametrize("prompts", [["One", "Two of", "3"], [[5, 6], [7], [8, 9, 10]]])
def test_a_list_of_prompts_gets_n_choices_each_in_order(complete, prompts):
    sampling = {"n": 2, "temperature": 1, "seed": 0}
    alone = [complete(prompt, **sampling) for prompt in prompts]
    texts = [choice.text for answer in alone for choice in answer.choices]
    together = complete(prompts, **sampling)
    assert [(choice.index, choice.text) for choice in together.choices] == list(enumerate(texts))
    assert len(set(texts)) == 6
    streamed = [""] * 6
    *chunks, last = complete(prompts, True, stream_options={"include_usage": True}, **sampling)
    for chunk in chunks:
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == texts
    total = sum(answer.usage.total_tokens for answer in alone)
    assert together.usage.total_tokens == last.usage.total_tokens == total


def test_characters_split_over_tokens_and_line_separators_survive_a_stream(complete):
    text = "🍕 北京\u2028\x85鬱"
    chunks = complete(stream=True, max_tokens=40, structured_outputs={"choice": [text]})
    assert "".join(chunk.choices[0].text for chunk in chunks) == text


def test_a_stop_string_that_spans_tokens_is_never_streamed(complete):
    body = {"guided_choice": ["red green blue"], "stop": "een bl", "max_tokens": 20}
    choices = [chunk.choices[0] for chunk in complete(stream=True, **body)]
    assert "".join(choice.text for choice in choices) == "red gr"
    assert (choices[-1].finish_reason, choices[-1].stop_reason) == ("stop", "een bl")


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_gives_the_reference_s_logprobs_on_a_cached_prompt(complete, tiny_model, max_tokens):
    complete()
    [choice] = complete(echo=True, logprobs=2, max_tokens=max_tokens).choices
    ids, shape = choice.prompt_token_ids + choice.token_ids, choice.logprobs
    logits = reference_logits(tiny_model, ids)[:-1].astype(np.float64)
    expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    assert shape.token_logprobs[0] is shape.top_logprobs[0] is None
    assert shape.token_logprobs[1:] == pytest.approx(
        expected[range(len(ids) - 1), ids[1:]], abs=1e-3
    )
    best = [sorted(top.values())[-2:] for top in shape.top_logprobs[1:]]
    assert np.array(best) == pytest.approx(np.sort(expected)[:, -2:], abs=1e-3)
    assert choice.text.startswith(PROMPT)
    assert "".join(shape.tokens) == choice.text
    assert all(map(choice.text.startswith, shape.tokens, shape.text_offset))


def test_streamed_logprobs_join_to_the_whole_ones_for_each_choice(complete):
    body = {"prompt": "Pizza 🍕 is", "echo": True, "logprobs": 1, "n": 2}
    whole = complete(**body).choices[1].logprobs
    assert "bytes:\\x95" in whole.tokens
    assert whole.text_offset[whole.tokens.index(" is")] == len("Pizza 🍕")
    chunks = [chunk.choices[0] for chunk in complete(stream=True, **body)]
    parts = [choice.logprobs for choice in chunks if choice.index == 1]
    assert [token for part in parts for token in part.tokens] == whole.tokens
    assert [offset for part in parts for offset in part.text_offset] == whole.text_offset


def test_prompt_logprobs_come_in_vllm_s_shape(complete):
    [choice] = complete([5, 6, 7], prompt_logprobs=1).choices
    first, second, _ = choice.prompt_logprobs
    assert first is None
    assert second["6"]["logprob"] < 0
    assert 1 in [entry["rank"] for entry in second.values()]


def test_vllm_s_fields_are_null_when_not_asked_for(complete):
    for answer in (complete(return_token_ids=False), *complete(stream=True, return_token_ids=None)):
        [choice] = answer.choices
        assert choice.prompt_logprobs is choice.prompt_token_ids is choice.token_ids is None


def test_vllm_s_extras_reach_the_sampler(complete):
    eos = {"logit_bias": {"2": 100}}
    assert complete(**eos).choices[0].token_ids == [2]
    assert complete(**eos, ignore_eos=True).choices[0].token_ids == [2] * 8
    assert len(complete(**eos, min_tokens=3).choices[0].token_ids) == 4
    greedy = complete().choices[0].token_ids
    for narrow in [{"top_k": 1}, {"min_p": 1}, {"top_p": 0}, {"temperature": 1e-9}]:
        assert complete(**{"temperature": 1} | narrow).choices[0].token_ids == greedy
    [stopped] = complete(stop_token_ids=[greedy[2]]).choices
    assert (stopped.token_ids, stopped.stop_reason) == (greedy[:3], greedy[2])


def test_max_tokens_is_16_unless_set(client):
    answer = client.completions.create(model="tiny", prompt="Hi", extra_body={"ignore_eos": True})
    assert answer.usage.completion_tokens == 16


def test_parameters_that_change_nothing_are_accepted(complete):
    harmless = {"user": "u", "best_of": 1, "suffix": "", "use_beam_search": False, "unheard": None}
    assert complete(**harmless).choices[0].text == complete().choices[0].text


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"suffix": "end"}, "suffix"),
        ({"best_of": 3}, "best_of"),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"bad_words": [""]}, "bad_words"),
        ({"allowed_token_ids": []}, "allowed_token_ids"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"guided_grammar": "root ::= missing"}, "guided_grammar"),
        ({"temprature": 0.5}, "temprature"),
        ({"structured_outputs": {"grammar": "root ::= x"}}, "structured_outputs"),
        ({"guided_regex": "("}, "guided_regex"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": 2}, "top_p"),
        ({"seed": 2**64}, "seed"),
        ({"stop": [""]}, "stop"),
        ({"logit_bias": {"49152": 1}}, "logit_bias"),
        ({"stop_token_ids": [-1]}, "stop_token_ids"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": ["fine", [49152]]}, "prompt"),
        ({"prompt": ["a"] * 100, "n": 100}, "prompt"),
        ({"prompt": [1] * 8000}, "prompt"),  # fits the context, but not the pool
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_wrong_or_unimplemented_parameter_is_refused_by_name(complete, body, param, stream):
    with pytest.raises(openai.BadRequestError) as refusal:
        complete(stream=stream, **body)
    assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error")
    assert refusal.value.body["message"].startswith(param)
