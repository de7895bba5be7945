"""Reads a body of OpenAI's Responses API.

A response repeats the settings of its request, and is stored with them. So each one is rebuilt
here from values that were checked, and nothing that is ignored is kept.
"""

from dataclasses import dataclass

from warmfleet.api import checks
from warmfleet.api.conversation import Conversation, Message
from warmfleet.core.errors import InvalidRequestError
from warmfleet.dialects.blocks import refuse_chat_only_fields
from warmfleet.dialects.body_reader import BodyReader
from warmfleet.dialects.call import CHAT, Call
from warmfleet.dialects.custom_tools import CustomTools
from warmfleet.dialects.json_body import Json, expect, one_of, present, refuse_unimplemented
from warmfleet.dialects.responses_input import ResponsesInput
from warmfleet.dialects.responses_record import StoredConversation
from warmfleet.dialects.responses_tools import OfferedTool, ResponsesTools, read_tool_choice
from warmfleet.dialects.retention import OPENAI_TTL
from warmfleet.dialects.transcript import with_system, without_old_reasoning
from warmfleet.dialects.translation import Origin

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
# Each is listed with the values at which it changes nothing.
_UNIMPLEMENTED: dict[str, tuple[object, ...]] = {
    "background": (),
    "conversation": (),
    "personality": (),
    "prompt": (),
}

# A response repeats these as they came, or with these defaults. Each is checked where it is used.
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
    """A body of the Responses API, once it is read."""

    call: Call
    conversation: StoredConversation  # without the instructions, which are not inherited
    settings: Json  # what the response repeats
    call_fields: dict[str, Json]  # how an output item names each tool, by the name the model sees
    store: bool
    generates: bool  # False for a request that only warms the cache


def read_responses_body(
    body: Json, origin: Origin, earlier: StoredConversation | None
) -> ResponsesBody:
    """Reads this API's own fields, and then the ones that all dialects share."""
    reader = BodyReader(body, origin, _IGNORED)
    _refuse_unanswerable(reader, is_continued=earlier is not None)
    _note_shortening(reader)

    given = present("body", body)
    settings: Json = {name: given.get(name, default) for name, default in _REPEATED.items()}
    settings |= _take_labels(reader)
    settings["text"] = _take_text(reader)
    settings["reasoning"] = _take_reasoning(reader)
    tool_choice = read_tool_choice(reader.take("tool_choice", "auto"))
    settings["tool_choice"] = tool_choice.repeated

    tools = ResponsesTools(reader.take("tools", []), earlier.tools if earlier else {})
    earlier_messages = earlier.messages if earlier else None
    messages = ResponsesInput(reader.take("input", []), earlier_messages, tools).messages
    if settings["reasoning"].get("context") == "current_turn":
        messages = without_old_reasoning(messages, num_kept_turns=1)
    settings["tools"] = tools.repeated
    offered = tools.offered()

    if reader.has("max_output_tokens"):
        limit = checks.integer("max_output_tokens", reader.take("max_output_tokens"), 0)
        reader.set_param("max_tokens", limit, field="max_output_tokens")
    generates = _take_cache_options(reader, settings)
    store = checks.flag("store", reader.take("store", True))
    chat = reader.take_chat(
        _take_conversation(reader, messages, generates),
        tools=_as_functions(reader, offered),
        tool_choice=tool_choice.for_chat,
        split_reasoning=True,
    )
    if not generates:
        reader.set_param("max_tokens", 0, field="max_output_tokens")
    return ResponsesBody(
        # Agents ask for the longest answer that any model may give, however long the prompt is.
        call=reader.finish([chat], fit_max_tokens=True),
        conversation=StoredConversation(messages, tools.loaded()),
        settings=settings,
        call_fields={name: tool.call_fields for name, tool in offered.items()},
        store=store,
        generates=generates,
    )


def _refuse_unanswerable(reader: BodyReader, is_continued: bool) -> None:
    """Refuses a body that has no input, or that asks for what this route cannot give."""
    reader.refuse_unimplemented(_UNIMPLEMENTED)
    if reader.has("messages"):
        raise InvalidRequestError("messages", f"go to {CHAT}; this route takes input.")
    if "message.output_text.logprobs" in checks.items("include", reader.take("include", [])):
        raise InvalidRequestError("include", f"log-probabilities are implemented for {CHAT}.")
    if not reader.has("input") and not is_continued:
        raise InvalidRequestError("input", "is missing.")
    refuse_chat_only_fields(reader)


def _take_conversation(
    reader: BodyReader, messages: list[Message], generates: bool
) -> Conversation:
    """Puts `instructions` before the messages."""
    instructions = checks.text("instructions", reader.take("instructions", ""))
    messages = with_system("instructions", instructions, messages)
    if not messages and not generates:  # A client may warm the cache with its tools alone.
        messages = [Message.of("user", [], "input")]
    return Conversation(tuple(messages), "input")


def _as_functions(reader: BodyReader, offered: dict[str, OfferedTool]) -> list[object]:
    """Returns the tools as the template is shown them, with each custom tool as a function."""
    custom = CustomTools()
    functions = [custom.as_function("tools", tool.chat) for tool in offered.values()]
    reader.call.add_notes(custom.notes)
    return functions


def _note_shortening(reader: BodyReader) -> None:
    """Adds a note for each field that asks to shorten a long prompt, which is never done."""
    truncation = one_of("truncation", reader.take("truncation", "disabled"), ("auto", "disabled"))
    if truncation == "auto":
        reader.note("truncation: auto is not applied; a prompt past the context is refused.")
    if reader.take("context_management"):
        reader.note("context_management: is not applied; call /v1/responses/compact instead.")


def _take_labels(reader: BodyReader) -> Json:
    """Returns the settings that change nothing here, and that a response has to repeat."""
    metadata = expect("metadata", reader.take("metadata", {}), dict)
    checks.json_size("metadata", metadata, MAX_METADATA_CHARS)  # It bounds the depth.
    checks.text("metadata", checks.dump_json("metadata", metadata), MAX_METADATA_CHARS)
    labels: Json = {"metadata": metadata, "max_tool_calls": None}
    if reader.has("max_tool_calls"):  # It counts only the tools that a server runs.
        limit = reader.take("max_tool_calls")
        labels["max_tool_calls"] = checks.integer("max_tool_calls", limit, 0)
    for name in ("prompt_cache_key", "safety_identifier"):
        label = reader.take(name)
        labels[name] = None if label is None else checks.text(name, label, MAX_LABEL_CHARS)
    return labels


def _take_text(reader: BodyReader) -> Json:
    """Sets the answer's format from `text`, and returns `text` as the response repeats it."""
    text = reader.take_object("text")
    levels = ("low", "medium", "high")
    if one_of("text.verbosity", text.get("verbosity", "medium"), levels) != "medium":
        reader.note("text.verbosity: is not applied; ask for a length in the instructions.")
    if "format" not in text:
        return {"format": {"type": "text"}}

    field = "text.format"
    shape = present(field, text["format"])
    kind = one_of(f"{field}.type", shape.get("type"), ("text", "json_object", "json_schema"))
    if kind != "json_schema":
        reader.set_format(field, kind)
        return {"format": {"type": kind}}
    reader.set_schema_format(field, shape, wrapper_field=field)
    repeated = {
        "type": kind,
        "name": checks.text(f"{field}.name", shape.get("name", ""), MAX_LABEL_CHARS),
        "description": None,  # The model is not shown it.
        "schema": shape.get("schema", {}),
        "strict": True,  # A schema is always enforced.
    }
    return {"format": repeated}


def _take_reasoning(reader: BodyReader) -> Json:
    """Sets the effort from `reasoning`, and returns `reasoning` as the response repeats it."""
    reasoning = reader.take_object("reasoning")
    refuse_unimplemented("reasoning", reasoning, {"experimental": (), "mode": ("standard",)})
    repeated: Json = {"effort": None, "summary": None}  # Reasoning is given whole, not summarised.
    if reasoning.get("effort"):
        reader.set_effort(reasoning["effort"], "reasoning.effort")
        repeated["effort"] = reasoning["effort"]
    contexts = ("auto", "current_turn", "all_turns")
    if one_of("reasoning.context", reasoning.get("context", "auto"), contexts) == "current_turn":
        repeated["context"] = "current_turn"
    return repeated


def _take_cache_options(reader: BodyReader, settings: Json) -> bool:
    """Adds `prompt_cache_options` to `settings`, and returns whether an answer is wanted."""
    options = reader.take_object("prompt_cache_options")
    if options:
        settings["prompt_cache_options"] = {
            "mode": "explicit" if options.get("mode") == "explicit" else "implicit",
            "ttl": "12h" if options.get("ttl") == "12h" else OPENAI_TTL,
        }
    if "comparison_response_id" in options:  # `cache_advice` explains a miss with no id to go by.
        settings["prompt_cache_diagnostics"] = {"type": "unavailable"}
    is_prewarm = checks.flag("prompt_cache_options.prewarm", options.get("prewarm", False))
    return checks.flag("generate", reader.take("generate", True)) and not is_prewarm
