"""The tokens by which a worker tells a tool call from a finished turn."""

import pytest

from support.speakers import END, tool

CALLS = {
    "tagged": "<tool_call>",
    "xml": "<tool_call>",
    "llama": "<|python_tag|>",
    "mistral": "[TOOL_CALLS]",
    "granite 3": "<|tool_call|>",
    "gemma": "<|tool_call>",
    "function gemma": "<start_function_call>",
    "channels": "<|call|>",
    "glm 4.5": "<tool_call><|observation|>",
    "minimax": "<minimax:tool_call>",
    "deepseek 3.1": "<｜tool▁calls▁begin｜>",  # noqa: RUF001
    "deepseek 3.2": "｜DSML｜",  # noqa: RUF001
    "kimi": "<|tool_calls_section_begin|>",
}


@pytest.mark.parametrize("template", CALLS)
def test_only_a_call_has_one_and_only_with_tools(speaker, template):
    call_ids = set(speaker.prepare(template, tools=[tool("clock", properties={})]).call_ids)
    assert call_ids >= set(speaker.encode(CALLS[template]))
    assert not call_ids & set(speaker.encode("<|channel|>final<|message|>It is noon." + END))
    assert not speaker.prepare(template).call_ids
