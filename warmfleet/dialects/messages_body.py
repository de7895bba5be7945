"""Rewrites a body of Anthropic's Messages API as one of chat completions."""

import json
import re
from itertools import groupby

from warmfleet.core.errors import InvalidRequestError
from warmfleet.dialects.blocks import (
    Block,
    Transcript,
    chat_tool,
    objects,
    present,
    string,
    texts,
    unimplemented,
    with_system,
)
from warmfleet.frontend import checks
from warmfleet.frontend.limits import MAX_MESSAGE_BYTES
from warmfleet.openai_api.codec import Json, expect
from warmfleet.openai_api.retention import asked_retention_s

# Coding agents put it first, and change it on every request.
_BILLING_LINE = re.compile(r"\A\s*x-anthropic-billing-header[^\n]*\n*")

# These say how to bill, route, cache or shorten a request.
_IGNORED = (
    "billing_policy",
    "cache_control",
    "context_management",
    "diagnostics",
    "inference_geo",
    "speed",
    "user_profile_id",
    "workspace_id",
)
_UNIMPLEMENTED = ("compaction", "container", "mcp_servers", "thread")


def messages_as_chat(body: Json) -> Json:
    rest = {name: value for name, value in present("body", body).items() if name not in _IGNORED}
    rest.setdefault("cache_retention_s", asked_retention_s(body))
    for name in _UNIMPLEMENTED:
        if rest.pop(name, None):
            raise InvalidRequestError(name, "is not implemented.")
    if "messages" not in rest:
        raise InvalidRequestError("messages", "is missing.")
    messages = _conversation(rest["messages"])
    if not messages:
        raise InvalidRequestError("messages", "must not be empty.")
    rest["messages"] = with_system(_system("system", rest.pop("system", "")), messages)
    if messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
        rest.setdefault("continue_final_message", True)  # The client has begun the answer.
    if "stop_sequences" in rest:
        rest["stop"] = checks.items("stop_sequences", rest.pop("stop_sequences"))
    rest["tools"] = [_tool(where, tool) for where, tool in objects("tools", rest.get("tools", []))]
    _take_tool_choice(rest)
    _take_output(rest)
    _take_thinking(rest)
    return rest


def _system(field: str, content: object) -> str:
    kept = (_BILLING_LINE.sub("", text) for text in texts(field, content, ["text"]))
    return "\n".join(filter(None, kept))


def _conversation(messages: object) -> list[Json]:
    transcript = Transcript()
    # Messages in a row from one role are one turn.
    for role, run in groupby(objects("messages", messages), lambda each: _role(*each)):
        contents = [(f"{where}.content", message.get("content")) for where, message in run]
        if role == "system":
            if text := "\n".join(filter(None, (_system(*content) for content in contents))):
                transcript.add("system", text)
            continue
        blocks = [block for content in contents for block in _blocks(*content)]
        if role == "assistant":
            for where, block in blocks:
                transcript.say(_said(where, block))
        else:
            _add_user_turn(transcript, blocks)
    return transcript.messages()


def _role(where: str, message: Json) -> str:
    if (role := message.get("role")) not in ("user", "assistant", "system"):
        raise InvalidRequestError(f"{where}.role", "must be user, assistant or system.")
    return str(role)


def _blocks(field: str, content: object) -> list[tuple[str, Json]]:
    if isinstance(content, str):
        return [(field, {"type": "text", "text": checks.text(field, content)})]
    if not isinstance(content, list):
        raise InvalidRequestError(field, "must be a string or a list of blocks.")
    return list(objects(field, content))


def _said(where: str, block: Json) -> Block:
    match kind := string(where, block, "type"):
        case "text":
            return Block("text", [string(where, block, "text")])
        case "thinking":
            return Block("reasoning", [string(where, block, "thinking")])
        case "redacted_thinking":  # Only the service that wrote it can read it.
            return Block("reasoning")
        case "tool_use":
            arguments = expect(f"{where}.input", block.get("input", {}), dict)
            checks.json_size(f"{where}.input", arguments, MAX_MESSAGE_BYTES)
            text = json.dumps(arguments, ensure_ascii=False)
            return Block("call", [text], string(where, block, "name"), string(where, block, "id"))
    raise unimplemented(f"{where}.type", kind, "an assistant has text, thinking and tool_use")


def _add_user_turn(transcript: Transcript, blocks: list[tuple[str, Json]]) -> None:
    """Results come first, since templates want them right after their calls."""
    said = []
    for where, block in blocks:
        match kind := string(where, block, "type"):
            case "text":
                said.append(string(where, block, "text"))
            case "tool_result":
                text = "\n".join(texts(f"{where}.content", block.get("content", ""), ["text"]))
                text = f"Error: {text}" if block.get("is_error") else text
                transcript.add("tool", text, tool_call_id=string(where, block, "tool_use_id"))
            case _:
                raise unimplemented(f"{where}.type", kind, "a user has text and tool_result")
    if said or not blocks:
        transcript.add("user", "\n".join(said))


def _tool(where: str, tool: Json) -> Json:
    if (kind := tool.get("type", "custom")) != "custom":
        raise unimplemented(f"{where}.type", kind, "only tools with an input_schema are")
    schema = expect(f"{where}.input_schema", tool.get("input_schema"), dict)
    return chat_tool(string(where, tool, "name"), tool, schema)


def _take_tool_choice(body: Json) -> None:
    choice = present("tool_choice", body.pop("tool_choice", {"type": "auto"}))
    match choice:
        case {"type": "auto" | "none" | "any" as kind}:
            body["tool_choice"] = "required" if kind == "any" else kind
        case {"type": "tool", "name": str(name)}:
            body["tool_choice"] = {"type": "function", "function": {"name": name}}
        case _:
            raise InvalidRequestError("tool_choice", "must be auto, any, none, or a named tool.")
    name = "disable_parallel_tool_use"
    if checks.flag(f"tool_choice.{name}", choice.get(name, False)):
        body["parallel_tool_calls"] = False


def _take_output(body: Json) -> None:
    config = present("output_config", body.pop("output_config", {}))
    if "effort" in config:
        body["reasoning_effort"] = config["effort"]
    match config.get("format", body.pop("output_format", None)):  # the older name
        case {"type": "json_schema", "schema": dict(schema)}:
            body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
        case None:
            pass
        case _:
            raise InvalidRequestError("output_config.format", "must be json_schema, with a schema.")


def _take_thinking(body: Json) -> None:
    match body.pop("thinking", None):
        case {"type": "disabled"}:
            body["reasoning_effort"] = "none"
        case {"type": "enabled", "budget_tokens": int(budget)}:
            body["thinking_token_budget"] = budget
        case {"type": "adaptive" | "between_tools"}:
            variables = expect("chat_template_kwargs", body.get("chat_template_kwargs", {}), dict)
            body["chat_template_kwargs"] = {"enable_thinking": True, **variables}
        case None:
            pass
        case _:
            problem = "must be disabled, adaptive, or enabled with budget_tokens."
            raise InvalidRequestError("thinking", problem)
