"""Request bodies for property tests: mostly right, with anything at all in a few places."""

from hypothesis import strategies as st

_TEXT = st.text(st.characters() | st.sampled_from("\ud800\u2028\n\x00"), max_size=6)
_KEYS = st.sampled_from(["type", "name", "function", "schema", "json", "role", "content", "$ref"])
ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 3) | st.just(2**70) | st.floats() | _TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_KEYS | _TEXT, inner, max_size=3),
    max_leaves=5,
)

_TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
_CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
_SHARED = {
    "model": "tiny",
    "n": 2,
    "seed": 1,
    "stop": ["a"],
    "stop_token_ids": [3],
    "temperature": 0.5,
    "top_p": 0.5,
    "top_k": 5,
    "min_p": 0.1,
    "min_tokens": 1,
    "ignore_eos": True,
    "presence_penalty": 1,
    "repetition_penalty": 1.1,
    "logit_bias": {"5": 3},
    "prompt_logprobs": 1,
    "cache_salt": "s",
    "detokenize": False,
    "add_special_tokens": True,
    "return_token_ids": True,
    "best_of": 1,
    "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "array"}}},
    "structured_outputs": {"choice": ["a", "b"]},
    "guided_json": '{"type": "integer"}',
}
_COMPLETION = {"echo": True, "logprobs": 1, "suffix": ""}
_CHAT = {
    "logprobs": True,
    "top_logprobs": 0,
    "max_completion_tokens": 2,
    "tools": [_TOOL],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
    "parallel_tool_calls": False,
    "continue_final_message": True,
    "chat_template_kwargs": {"a": 1},
}
_PROMPTS = ["Hi", ["Hi", "Ho"], [5, 6], [[5], [6]]]
_MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    {"role": "assistant", "content": None, "tool_calls": [_CALL]},
]


def _spoiled(draw, value):
    """`value` with one of its parts, at any depth, replaced."""
    if isinstance(value, dict) and value and draw(st.integers(0, 3)):
        key = draw(st.sampled_from(sorted(value)))
        return {**value, key: _spoiled(draw, value[key])}
    if isinstance(value, list) and value and draw(st.integers(0, 3)):
        at = draw(st.integers(0, len(value) - 1))
        return [*value[:at], _spoiled(draw, value[at]), *value[at + 1 :]]
    return draw(ANYTHING)


@st.composite
def bodies(draw):
    is_chat = draw(st.booleans())
    fields = _SHARED | (_CHAT if is_chat else _COMPLETION)
    body = {
        name: fields[name] for name in draw(st.lists(st.sampled_from(sorted(fields)), max_size=6))
    }
    body |= {"messages": _MESSAGES} if is_chat else {"prompt": draw(st.sampled_from(_PROMPTS))}
    for name in draw(st.lists(st.sampled_from(sorted(body)), max_size=2)):
        body[name] = _spoiled(draw, body[name])
    return body | {"max_tokens": draw(st.sampled_from([2, 2, 2, 0, -1, "2"]))}
