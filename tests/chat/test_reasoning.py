"""Reasoning: apart from the answer, ahead of a constraint, and within a budget."""

import pytest

from support.speakers import HELLO, tool
from warmfleet import InvalidRequestError, StructuredOutputsParams
from warmfleet.api.request import Request

THOUGHTS = {  # what comes before the reasoning, and between it and the answer
    "tagged": ("<think>\n", "\n</think>\n\n"),
    "xml": ("", "\n</think>\n\n"),
    "mistral": ("[THINK]", "[/THINK]"),
    "gemma": ("<|channel>thought\n", "\n<channel|>"),
    "channels": (
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
    ),
}
YES = {"structured_outputs": StructuredOutputsParams(choice=["Yes"])}


def test_reasoning_is_counted_with_its_markers_and_the_text_stays_whole(speaker):
    output = speaker.read(speaker.prepare("tagged"), "<think>\nHm.\n</think>\n\nYes")
    assert (output.reasoning, output.content, output.reasoning_tokens) == ("Hm.", "Yes", 7)
    assert output.text == "\nHm.\n\n\nYes"  # These markers are special tokens.
    cut = speaker.read(speaker.prepare("xml"), "Hm, so")
    assert (cut.reasoning, cut.content, cut.reasoning_tokens) == ("Hm, so", "", 6)
    plain = speaker.read(speaker.prepare("tagged"), "\nA <b>")
    assert (plain.reasoning, plain.content, plain.reasoning_tokens) == ("", "\nA <b>", 0)


def test_a_stop_string_and_a_marker_keep_their_order(speaker):
    prepared = speaker.prepare("mistral", params={"stop": ["!?"]})
    output = speaker.read(prepared, "[THINK]Ha![/THINK]Yes!? More")
    assert (output.reasoning, output.content, output.stop_reason) == ("Ha!", "Yes", "!?")


def test_unsplit_reasoning_stays_in_the_text_beside_calls(speakers):
    speaker, thought = speakers[1], "<think>\nHm.\n</think>"
    prepared = speaker.prepare("tagged", tools=[tool("f")], split_reasoning=False)
    output = speaker.read(prepared, thought + '\n\n<tool_call>{"name": "f"}</tool_call>')
    assert (output.reasoning, output.content, len(output.tool_calls)) == ("", thought, 1)
    assert speaker.prepare("tagged", split_reasoning=False).new_reader is None


@pytest.mark.parametrize("name", THOUGHTS)
def test_a_constraint_binds_after_the_reasoning(speakers, name):
    before, between = THOUGHTS[name]
    for speaker in speakers:
        prepared = speaker.prepare(name, params=YES, split_reasoning=True)
        output = speaker.read(prepared, f"{before}No?{between}Yes")
        assert (output.reasoning, output.content) == ("No?", "Yes")
        assert speaker.accepts(prepared, f"{before}No?{between}Yes")
        assert not speaker.accepts(prepared, f"{before}No?{between}No")
        assert not speaker.accepts(prepared, f"{before}No?")


@pytest.mark.parametrize("name", ["tagged", "xml"])
def test_a_constraint_binds_at_once_for_a_caller_who_asks_nothing_of_reasoning(speaker, name):
    for split in (None, False):
        prepared = speaker.prepare(name, params=YES, split_reasoning=split)
        assert speaker.allowed(speaker.state(prepared)) == speaker.encode("Y")
        assert speaker.read(prepared, "Yes").content == "Yes"


@pytest.mark.parametrize("name", THOUGHTS)
@pytest.mark.parametrize("params", [{}, YES], ids=["free", "bound"])
def test_a_budget_closes_the_reasoning_on_whichever_worker(speakers, name, params):
    for speaker in speakers:
        prepared = speaker.prepare(name, params={"thinking_token_budget": 4, **params})
        token_ids = speaker.encode(THOUGHTS[name][0].strip() + "abcé")  # The last has two tokens.
        while len(forced := speaker.allowed(speaker.state(prepared, token_ids))) == 1:
            token_ids += forced
            if speaker.tokenizer.decode(token_ids).endswith(("Y", "assistant")):
                break
        output = speaker.read(prepared, token_ids)
        assert output.reasoning == "abcé"
        assert THOUGHTS[name][1].strip()[:7] in speaker.tokenizer.decode(token_ids)


def test_a_budget_leaves_alone_a_model_that_answers_by_itself(speaker):
    prepared = speaker.prepare("tagged", params={"thinking_token_budget": 4})
    assert speaker.accepts(prepared, "An answer with no thought")
    assert speaker.accepts(prepared, "<think>a</think>and a long answer")
    assert not speaker.accepts(prepared, "<think>abcde</think>")
    prepared = speaker.prepare("channels", params={"thinking_token_budget": 1})
    once = "<|channel|>analysis<|message|>a<|end|><|start|>assistant"
    assert speaker.accepts(prepared, once) and not speaker.accepts(prepared, once + once)


def test_an_effort_reaches_the_template_or_bounds_the_reasoning(speaker):
    picky = (
        "{# </think> #}{{ raise_exception('no') if reasoning_effort not in ['low', 'high'] }}"
        "{{ reasoning_effort }}"
    )
    for effort, shown in [("minimal", "low"), ("low", "low"), ("medium", "high"), ("max", "high")]:
        prepared = speaker.prepare(picky, reasoning_effort=effort)
        assert (prepared.prompt_text, prepared.sampling.thinking_budget) == (shown, None)

    def budget(name, effort):
        found = speaker.prepare(name, reasoning_effort=effort).sampling.thinking_budget
        return found and found.num_tokens

    assert [budget("xml", effort) for effort in ("none", "low", "high")] == [0, 1024, None]
    assert budget("tagged", "none") is budget("llama", "low") is None


def test_a_message_that_is_continued_may_be_in_the_middle_of_its_reasoning(speaker):
    def read(begun):
        messages = [*HELLO, {"role": "assistant", "content": begun}]
        prepared = speaker.prepare("tagged", messages, continue_final_message=True, echo=True)
        output = speaker.read(prepared, "a</think>b")
        return output.reasoning, output.content

    assert read("<think>So") == ("a", "<think>Sob")
    assert read("So ")[0] == ""


def test_a_budget_needs_a_chat(speaker):
    request = speaker.prepare("tagged", params={"thinking_token_budget": 4}).request
    with pytest.raises(InvalidRequestError, match="thinking_token_budget: needs a chat"):
        speaker.preparer.prepare(Request("Hi", request.params))
