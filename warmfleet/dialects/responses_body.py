"""Rewrites a body of OpenAI's Responses API as one of chat completions."""

from dataclasses import dataclass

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
from warmfleet.openai_api.calls import CHAT
from warmfleet.openai_api.codec import Json, expect

MAX_METADATA_CHARS = 2**14

_TEXT_PARTS = ("input_text", "output_text", "text", "refusal")
_ROLES = ("user", "assistant", "system", "developer")

# These say how to bill, route or shorten a request, or bound tools that are not implemented.
_IGNORED = (
    "access_programs",
    "client_metadata",
    "context_management",
    "max_tool_calls",
    "previous_response_id",  # The caller has looked it up.
    "storage_routing",
    "stream_options",
    "truncation",
)
_UNIMPLEMENTED = ("background", "conversation", "prompt")

# What a response repeats of its request, with the defaults.
_SETTINGS: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}


@dataclass(frozen=True, slots=True)
class ResponsesBody:
    chat: Json
    messages: list[Json]  # without the instructions, which a later response does not inherit
    settings: Json
    namespaced: dict[str, Json]  # by the name that the model sees: a tool's name and namespace
    store: bool


def read_responses_body(body: Json, earlier: list[Json]) -> ResponsesBody:
    rest = {name: value for name, value in present("body", body).items() if name not in _IGNORED}
    for name in _UNIMPLEMENTED:
        if rest.pop(name, None):
            raise InvalidRequestError(name, "is not implemented.")
    if "messages" in rest:
        raise InvalidRequestError("messages", f"go to {CHAT}; this route takes input.")
    if "message.output_text.logprobs" in checks.items("include", rest.pop("include", [])):
        raise InvalidRequestError("include", f"log-probabilities are implemented for {CHAT}.")
    settings = _settings(rest)
    if not ("input" in rest or earlier):
        raise InvalidRequestError("input", "is missing.")
    messages = earlier + _conversation(rest.pop("input", []))
    instructions = checks.text("instructions", rest.pop("instructions", ""))
    rest["messages"] = with_system(instructions, messages)
    if "max_output_tokens" in rest:
        rest["max_tokens"] = rest.pop("max_output_tokens")
    if effort := present("reasoning", rest.pop("reasoning", {})).get("effort"):
        rest["reasoning_effort"] = effort
    _take_format(rest)
    namespaced = _take_tools(rest)
    store = checks.flag("store", rest.pop("store", True))
    return ResponsesBody(rest, messages, settings, namespaced, store)


def _settings(body: Json) -> Json:
    settings = {name: body.get(name, default) for name, default in _SETTINGS.items()}
    for name, value in settings.items():
        limit = MAX_METADATA_CHARS if name == "metadata" else MAX_MESSAGE_BYTES
        if checks.json_size(name, value, limit) > limit:
            raise InvalidRequestError(name, f"has more than the limit of {limit} characters.")
    expect("metadata", settings["metadata"], dict)
    return settings


def _conversation(items: object) -> list[Json]:
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    if not isinstance(items, list):
        raise InvalidRequestError("input", "must be a string or a list of items.")
    transcript = Transcript()
    for where, item in objects("input", items):
        is_reference = "id" in item and "role" not in item
        match kind := item.get("type", "item_reference" if is_reference else "message"):
            case "message":
                _add_message(transcript, where, item)
            case "reasoning":
                name = "content" if item.get("content") else "summary"
                kinds = ("reasoning_text", "summary_text", "text")
                transcript.say(
                    Block("reasoning", texts(f"{where}.{name}", item.get(name, ""), kinds))
                )
            case "function_call":
                arguments, call_id = (string(where, item, key) for key in ("arguments", "call_id"))
                transcript.say(Block("call", [arguments], _full_name(where, item), call_id))
            case "function_call_output":
                text = "\n".join(texts(f"{where}.output", item.get("output"), _TEXT_PARTS))
                transcript.add("tool", text, tool_call_id=string(where, item, "call_id"))
            case "item_reference":
                hint = "send the item itself, as clients do with store set to false"
                raise unimplemented(f"{where}.type", kind, hint)
            case _:
                hint = "message, reasoning, function_call and function_call_output are"
                raise unimplemented(f"{where}.type", kind, hint)
    return transcript.messages()


def _add_message(transcript: Transcript, where: str, item: Json) -> None:
    if (role := item.get("role")) not in _ROLES:
        raise InvalidRequestError(f"{where}.role", f"must be one of {', '.join(_ROLES)}.")
    text = "\n".join(texts(f"{where}.content", item.get("content"), _TEXT_PARTS))
    if role == "assistant":
        transcript.say(Block("text", [text]))
    else:
        transcript.add("user" if role == "user" else "system", text)


def _take_format(body: Json) -> None:
    shape = present("text", body.pop("text", {})).get("format")
    if shape is not None:
        kind = expect("text.format", shape, dict).get("type")
        if kind not in ("text", "json_object", "json_schema"):
            raise InvalidRequestError(
                "text.format.type", "must be text, json_object or json_schema."
            )
        body["response_format"] = {"type": kind, "json_schema": shape}


def _full_name(where: str, item: Json) -> str:
    name = string(where, item, "name")
    return f"{string(where, item, 'namespace')}__{name}" if item.get("namespace") else name


def _take_tools(body: Json) -> dict[str, Json]:
    tools, namespaced = [], {}
    for where, tool in objects("tools", body.get("tools", [])):
        members = [(where, tool)]
        if tool.get("type") == "namespace":
            space = {"namespace": checks.text(f"{where}.name", tool.get("name"), 256)}
            members = [
                (at, each | space) for at, each in objects(f"{where}.tools", tool.get("tools"))
            ]
        for at, member in members:
            name = _function_name(at, member)
            tools.append(chat_tool(name, member, member.get("parameters")))
            if member.get("namespace"):
                namespaced[name] = {"name": member["name"], "namespace": member["namespace"]}
    body["tools"] = tools
    match choice := body.get("tool_choice", "auto"):
        case {"type": "allowed_tools"}:
            listed = objects("tool_choice.tools", choice.get("tools"))
            allowed = {"mode": choice.get("mode"), "tools": [_chosen(*each) for each in listed]}
            body["tool_choice"] = {"type": "allowed_tools", "allowed_tools": allowed}
        case dict():
            body["tool_choice"] = _chosen("tool_choice", choice)
    return namespaced


def _function_name(where: str, tool: Json) -> str:
    if (kind := string(where, tool, "type")) != "function":
        raise unimplemented(
            f"{where}.type", kind, "only function tools, which the client runs, are"
        )
    return _full_name(where, tool)


def _chosen(where: str, tool: Json) -> Json:
    return {"type": "function", "function": {"name": _function_name(where, tool)}}
