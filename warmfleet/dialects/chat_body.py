"""Reads the bodies of OpenAI's completions and chat completions."""

from typing import Any

from warmfleet.api.conversation import Conversation
from warmfleet.api.limits import MAX_CHAT_ITEMS, MAX_TOOLS
from warmfleet.api.request import Prompt
from warmfleet.core.errors import InvalidRequestError
from warmfleet.dialects.body_reader import MAX_ANSWERS, BodyReader
from warmfleet.dialects.call import CHAT, COMPLETIONS, Call
from warmfleet.dialects.custom_tools import CustomTools, arguments_of_input, function_choice
from warmfleet.dialects.json_body import Json, expect
from warmfleet.dialects.translation import Origin

_DEFAULT_COMPLETION_TOKENS = 16


def read_completion_body(body: Json, origin: Origin) -> Call:
    """Reads a body of `/v1/completions`, which may have several prompts."""
    reader = BodyReader(body, origin)
    if not reader.has("prompt"):
        hint = f"; messages go to {CHAT}." if reader.has("messages") else "."
        raise InvalidRequestError("prompt", f"is missing{hint}")
    prompts = _listed_prompts(reader.take("prompt"))
    # Only here does null differ from an absent field: it lifts the limit.
    if "max_tokens" not in body:
        reader.set_param("max_tokens", _DEFAULT_COMPLETION_TOKENS, field="max_tokens")
    return reader.finish(prompts)


def _listed_prompts(prompt: object) -> list[Prompt]:
    """Tells a list of prompts from one prompt, which may itself be a list of token ids."""
    if isinstance(prompt, str):
        return [prompt]
    if not isinstance(prompt, list):
        raise InvalidRequestError("prompt", "must be a string, token ids, or a list of either.")
    if not prompt or not isinstance(prompt[0], str | list):
        return [prompt]
    # A list of too many prompts is refused for its length, so its items need no look.
    if len(prompt) > MAX_ANSWERS or all(isinstance(item, str | list) for item in prompt):
        return list(prompt)
    return [prompt]


def read_chat_body(body: Json, origin: Origin) -> Call:
    """Reads a body of `/v1/chat/completions`."""
    reader = BodyReader(body, origin)
    if not reader.has("messages"):
        hint = f"; a prompt goes to {COMPLETIONS}." if reader.has("prompt") else "."
        raise InvalidRequestError("messages", f"is missing{hint}")
    # vLLM's clients that know of reasoning say whether they want it.
    split_reasoning = reader.has("include_reasoning")
    reader.call.hides_reasoning = not reader.take_flag("include_reasoning", True)
    chat = reader.take_chat(
        _take_conversation(reader),
        tools=_take_tools(reader),
        tool_choice=function_choice(reader.take("tool_choice", "auto")),
        split_reasoning=split_reasoning,
    )
    _take_logprobs(reader)
    return reader.finish([chat])


def _take_conversation(reader: BodyReader) -> Conversation:
    messages = expect("messages", reader.take("messages"), list)
    if len(messages) <= MAX_CHAT_ITEMS:  # `Conversation.read` refuses more.
        messages = [_in_common_form(message) for message in messages]
    return Conversation.read(messages)


def _in_common_form(message: object) -> object:
    """Returns `message` with only function calls, and with all that it says in its content.

    Whatever is malformed is left as it is, for `Conversation.read` to refuse.
    """
    if not isinstance(message, dict):
        return message
    common = dict(message)
    if isinstance(common.get("tool_calls"), list):
        common["tool_calls"] = [_as_function_call(call) for call in common["tool_calls"]]
    if common.pop("audio", None):
        common["content"] = [*_content_parts(common.get("content")), {"type": "audio"}]
    if common.get("refusal") and common.get("content") is not None:
        refusal = {"type": "text", "text": common["refusal"]}
        common["content"] = [*_content_parts(common["content"]), refusal]
    return common


def _content_parts(content: object) -> list[object]:
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}] if content else []


def _as_function_call(call: Any) -> Any:
    """Rewrites a call to a custom tool as one to the function that the model was shown."""
    match call:
        case {"custom": {"name": name, "input": str(text)}}:
            function: Json = {"name": name, "arguments": arguments_of_input(text)}
            return {"id": call.get("id"), "type": "function", "function": function}
    return call


def _take_tools(reader: BodyReader) -> object:
    """Returns `tools` with each custom tool as a function. The frontend checks the rest."""
    tools = reader.take("tools")
    if not isinstance(tools, list) or len(tools) > MAX_TOOLS:
        return tools
    custom = CustomTools()
    functions = [custom.as_function(f"tools[{index}]", tool) for index, tool in enumerate(tools)]
    reader.call.custom_tools = custom.names
    reader.call.add_notes(custom.notes)
    return functions


def _take_logprobs(reader: BodyReader) -> None:
    """Reads chat's flag and count as vLLM's `logprobs`, which is the count alone."""
    num_alternatives = reader.take("top_logprobs", 0)
    if reader.take_flag("logprobs"):
        reader.set_param("logprobs", num_alternatives, field="top_logprobs")
    elif num_alternatives:
        raise InvalidRequestError("top_logprobs", "needs logprobs to be true.")
