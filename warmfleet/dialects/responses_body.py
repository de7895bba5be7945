"""Rewrites a body of OpenAI's Responses API as one of chat completions.

A response repeats the settings of its request, and is stored with them. So each one is rebuilt
here from values that were checked, and nothing that is ignored is kept.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

from warmfleet.api import checks
from warmfleet.api.checks import JsonReader
from warmfleet.core.errors import InvalidRequestError
from warmfleet.dialects.chat_body import CHAT
from warmfleet.dialects.json_body import Json, encode, expect, one_of, present, refuse_unimplemented
from warmfleet.dialects.responses_input import ResponsesInput
from warmfleet.dialects.responses_tools import OfferedTool, ResponsesTools, read_tool_choice
from warmfleet.dialects.retention import OPENAI_TTL, cache_parameters
from warmfleet.dialects.transcript import with_system, without_old_reasoning

# The record that is stored for a response: a list of parts, each one JSON object.
#
# The parts are the response, the settings that it repeats, the tools that its conversation loaded,
# and then each message of the whole conversation. So a record needs no earlier one, and the store
# keeps the parts that several records share only once.


@dataclass(frozen=True, slots=True)
class StoredConversation:
    """What a later response inherits through `previous_response_id`."""

    messages: list[Json]
    tools: dict[str, OfferedTool]  # those that input items loaded, by the name the model sees


def write_record(response: Json, settings: Json, conversation: StoredConversation) -> list[bytes]:
    """Returns the parts to store. `response` may hold the settings too."""
    own = {name: value for name, value in response.items() if name not in settings}
    parts = [own, settings]
    if conversation.tools:
        parts.append({"tools": {name: asdict(tool) for name, tool in conversation.tools.items()}})
    return [encode(part) for part in (*parts, *conversation.messages)]


def stored_response(record: Sequence[bytes]) -> bytes:
    """Returns the response's body, by joining the two objects that hold it."""
    response, settings = record[:2]
    return b"%b,%b" % (response[:-1], settings[1:])


def stored_conversation(field: str, record: Sequence[bytes]) -> StoredConversation:
    """Reads the conversation back. `field` is named if it is too large to read."""
    reader = JsonReader()
    parts = [reader.read(field, part) for part in record[2:]]
    tools = parts.pop(0)["tools"] if parts and "role" not in parts[0] else {}
    return StoredConversation(parts, {name: OfferedTool(**tool) for name, tool in tools.items()})


# Rewrites a body of OpenAI's Responses API as one of chat completions.
#
# A response repeats the settings of its request, and is stored with them. So each one is rebuilt
# here from values that were checked, and nothing that is ignored is kept.

MAX_METADATA_CHARS = 2**14
MAX_LABEL_CHARS = 1024  # a name or an id that the response only repeats

# These say how to bill or route a request, or tune features that are refused where they are used.
_IGNORED = (
    "access_programs",
    "background_options",
    "client_metadata",
    "image",
    "previous_response_id",  # The caller has looked it up.
    "storage_routing",
    "stream_options",
)
_UNIMPLEMENTED: dict[str, tuple[object, ...]] = {
    "background": (),
    "conversation": (),
    "personality": (),
    "prompt": (),
}

# Chat's reader checks these, and a response repeats them as they came, or with these defaults.
_REPEATED: Json = {
    "frequency_penalty": 0,
    "instructions": None,
    "max_output_tokens": None,
    "parallel_tool_calls": True,
    "presence_penalty": 0,
    "temperature": None,
    "top_p": None,
}


@dataclass(frozen=True, slots=True)
class ResponsesBody:
    chat: Json
    conversation: StoredConversation  # without the instructions, which are not inherited
    settings: Json  # what the response repeats
    call_fields: dict[str, Json]  # how an output item names each tool, by the name the model sees
    store: bool
    generates: bool  # False for a request that only warms the cache
    notes: list[str]


def read_responses_body(body: Json, earlier: StoredConversation | None) -> ResponsesBody:
    """Takes out each field that is this API's own. Chat's reader checks the ones that are left."""
    rest = {name: value for name, value in present("body", body).items() if name not in _IGNORED}
    rest |= cache_parameters(body)
    refuse_unimplemented("", rest, _UNIMPLEMENTED)
    if "messages" in rest:
        raise InvalidRequestError("messages", f"go to {CHAT}; this route takes input.")
    if "message.output_text.logprobs" in checks.items("include", rest.pop("include", [])):
        raise InvalidRequestError("include", f"log-probabilities are implemented for {CHAT}.")
    if "input" not in rest and earlier is None:
        raise InvalidRequestError("input", "is missing.")

    notes = _take_shortening(rest)
    settings = {name: rest.get(name, default) for name, default in _REPEATED.items()}
    settings |= _take_labels(rest)
    settings["text"] = _take_text(rest, notes)
    settings["reasoning"] = _take_reasoning(rest)
    rest["tool_choice"], settings["tool_choice"] = read_tool_choice(rest.get("tool_choice", "auto"))

    tools = ResponsesTools(rest.get("tools", []), dict(earlier.tools) if earlier else {})
    earlier_messages = earlier.messages if earlier else None
    messages = ResponsesInput(rest.pop("input", []), earlier_messages, tools).messages
    if settings["reasoning"].get("context") == "current_turn":
        messages = without_old_reasoning(messages, 1)
    offered = tools.offered()
    rest["tools"] = [tool.chat for _, tool in offered]
    settings["tools"] = tools.repeated
    instructions = checks.text("instructions", rest.pop("instructions", ""))
    rest["messages"] = with_system(instructions, messages)

    if "max_output_tokens" in rest:
        rest["max_tokens"] = checks.integer("max_output_tokens", rest.pop("max_output_tokens"), 0)
    generates = _take_cache_options(rest, settings)
    if not generates:
        rest["max_tokens"] = 0
        rest["messages"] = rest["messages"] or [{"role": "user", "content": ""}]
    return ResponsesBody(
        chat=rest,
        conversation=StoredConversation(messages, tools.loaded()),
        settings=settings,
        call_fields={name: tool.call_fields for name, tool in offered},
        store=checks.flag("store", rest.pop("store", True)),
        generates=generates,
        notes=notes,
    )


def _take_shortening(body: Json) -> list[str]:
    """Returns a note for each field that asks to shorten a long prompt, which is never done."""
    notes = []
    if one_of("truncation", body.pop("truncation", "disabled"), ("auto", "disabled")) == "auto":
        notes.append("truncation: auto is not applied; a prompt past the context is refused.")
    if body.pop("context_management", None):
        notes.append("context_management: is not applied; call /v1/responses/compact instead.")
    return notes


def _take_labels(body: Json) -> Json:
    """Returns the settings that change nothing here, and that a response has to repeat."""
    metadata = expect("metadata", body.pop("metadata", {}), dict)
    checks.json_size("metadata", metadata, MAX_METADATA_CHARS)
    checks.text("metadata", checks.dump_json("metadata", metadata), MAX_METADATA_CHARS)
    labels: Json = {"metadata": metadata, "max_tool_calls": None}
    if "max_tool_calls" in body:  # It counts only the tools that a server runs.
        labels["max_tool_calls"] = checks.integer("max_tool_calls", body.pop("max_tool_calls"), 0)
    for name in ("prompt_cache_key", "safety_identifier"):
        labels[name] = checks.text(name, body.pop(name), MAX_LABEL_CHARS) if name in body else None
    return labels


def _take_text(body: Json, notes: list[str]) -> Json:
    text = present("text", body.pop("text", {}))
    levels = ("low", "medium", "high")
    if one_of("text.verbosity", text.get("verbosity", "medium"), levels) != "medium":
        notes.append("text.verbosity: is not applied; ask for a length in the instructions.")
    shape = present("text.format", text.get("format", {"type": "text"}))
    kind = one_of("text.format.type", shape.get("type"), ("text", "json_object", "json_schema"))
    if "format" in text:
        body["response_format"] = {"type": kind, "json_schema": shape}
    if kind != "json_schema":
        return {"format": {"type": kind}}
    repeated = {
        "type": kind,
        "name": checks.text("text.format.name", shape.get("name", ""), MAX_LABEL_CHARS),
        "description": None,  # The model is not shown it.
        "schema": shape.get("schema", {}),
        "strict": True,  # A schema is always enforced.
    }
    return {"format": repeated}


def _take_reasoning(body: Json) -> Json:
    reasoning = present("reasoning", body.pop("reasoning", {}))
    refuse_unimplemented("reasoning", reasoning, {"experimental": (), "mode": ("standard",)})
    repeated: Json = {"effort": None, "summary": None}  # Reasoning is given whole, not summarised.
    if effort := reasoning.get("effort"):
        body["reasoning_effort"] = repeated["effort"] = effort
    contexts = ("auto", "current_turn", "all_turns")
    if one_of("reasoning.context", reasoning.get("context", "auto"), contexts) == "current_turn":
        repeated["context"] = "current_turn"
    return repeated


def _take_cache_options(body: Json, settings: Json) -> bool:
    """Adds `prompt_cache_options` to `settings`, and returns whether an answer is wanted."""
    options = present("prompt_cache_options", body.pop("prompt_cache_options", {}))
    if options:
        settings["prompt_cache_options"] = {
            "mode": "explicit" if options.get("mode") == "explicit" else "implicit",
            "ttl": "12h" if options.get("ttl") == "12h" else OPENAI_TTL,
        }
    if "comparison_response_id" in options:  # `cache_advice` explains a miss with no id to go by.
        settings["prompt_cache_diagnostics"] = {"type": "unavailable"}
    is_prewarm = checks.flag("prompt_cache_options.prewarm", options.get("prewarm", False))
    return checks.flag("generate", body.pop("generate", True)) and not is_prewarm
