"""The templates of the models that are published without one."""
# ruff: noqa: RUF001 (DeepSeek's tokens have full-width bars.)

import json
import shutil
from pathlib import Path

import pytest

from support.speakers import HELLO, calls_of, tool, turn
from warmfleet.models.chat_templates import SUPPLIED_TEMPLATES
from warmfleet.models.tokenizer import load_tokenizer

END = "<｜end▁of▁sentence｜>"
TOOLS = [tool("f", type="object")]
CALLS = [("f", {"a": "x", "b": [1]}), ("f", {"a": "y"})]
THINKING = {"tools": TOOLS, "template_kwargs": {"thinking": True}}


@pytest.mark.parametrize(
    ("model_type", "start"), [("deepseek_v32", "</think>"), ("deepseek_v4", "<think>")]
)
def test_a_chat_without_tools_drops_its_earlier_reasoning(speaker, model_type, start):
    messages = [{"role": "system", "content": "S"}, *HELLO, turn([], "Hi", "Hm."), *HELLO]
    assert speaker.prepare(SUPPLIED_TEMPLATES[model_type], messages).prompt_text == (
        f"<｜begin▁of▁sentence｜>S<｜User｜>Hello<｜Assistant｜></think>Hi{END}"
        f"<｜User｜>Hello<｜Assistant｜>{start}"
    )


@pytest.mark.parametrize(
    ("model_type", "expected"),
    [
        (
            "deepseek_v32",
            "\n\n<function_results>\n<result>0</result>\n<result>1</result>\n</function_results>\n\n",
        ),
        (
            "deepseek_v4",
            "<｜User｜><tool_result>0</tool_result>\n\n<tool_result>1</tool_result><｜Assistant｜>",
        ),
    ],
)
def test_calls_are_written_as_they_are_read_and_results_follow(speaker, model_type, expected):
    template = SUPPLIED_TEMPLATES[model_type]
    message = turn(CALLS, reasoning="Hm.")
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": str(index)}
        for index, call in enumerate(message["tool_calls"])
    ]
    first = speaker.prepare(template, tool_choice="required", **THINKING)
    second = speaker.prepare(template, [*HELLO, message, *results], **THINKING)
    answer, rest = second.prompt_text.removeprefix(first.prompt_text).split(END)
    output = speaker.read(first, answer)
    assert (output.reasoning, calls_of(output), rest) == ("Hm.", CALLS, f"{expected}<think>")
    assert speaker.accepts(first, answer)


def test_a_model_gets_one_only_if_it_has_none_of_its_own(tmp_path, tiny_model):
    shutil.copy(Path(tiny_model, "tokenizer.json"), tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "deepseek_v4"}))
    assert load_tokenizer(tmp_path).chat_templates == {"default": SUPPLIED_TEMPLATES["deepseek_v4"]}
    (tmp_path / "chat_template.jinja").write_text("own")
    assert load_tokenizer(tmp_path).chat_templates == {"default": "own"}
