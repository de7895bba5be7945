"""Reads a body of Anthropic's Messages API."""

from dataclasses import dataclass, replace

from warmfleet.api import checks
from warmfleet.api.conversation import Conversation, Message
from warmfleet.core.errors import InvalidRequestError
from warmfleet.dialects.blocks import refuse_chat_only_fields
from warmfleet.dialects.body_reader import BodyReader
from warmfleet.dialects.call import Call
from warmfleet.dialects.function_tools import (
    check_direct_calls,
    check_names,
    function_tool,
    tool_description,
)
from warmfleet.dialects.json_body import (
    Json,
    expect,
    objects,
    one_of,
    present,
    string,
    unimplemented,
)
from warmfleet.dialects.messages_input import MessagesInput, system_text
from warmfleet.dialects.transcript import with_system, without_old_reasoning
from warmfleet.dialects.translation import Origin

# These say how to bill or route a request, or what to do when a safety filter declines it.
_IGNORED = (
    "billing_policy",
    "diagnostics",
    "fallback_credit_token",
    "fallbacks",
    "inference_geo",
    "speed",
    "user_profile_id",
    "workspace_id",
)
# Each is listed with the values at which it changes nothing.
_UNIMPLEMENTED: dict[str, tuple[object, ...]] = {
    "compaction": (),
    "container": (),
    "mcp_servers": (),
    "resumption": ({"type": "disabled"},),
    "server_timeout_minutes": (),
    "thread": (),
}
_DISPLAYS = ("summarized", "omitted", "updates", "titles")


@dataclass(frozen=True, slots=True)
class MessagesBody:
    """A body of the Messages API, once it is read."""

    call: Call
    hides_thinking: bool  # The client wants the text of the thinking left out.


@dataclass(frozen=True, slots=True)
class _ToolChoice:
    """Anthropic's `tool_choice`, once it is read."""

    choice: str | Json  # as `Chat.tool_choice` takes it
    allows_parallel: bool
    name: str | None = None  # of the one tool that must be called


@dataclass(frozen=True, slots=True)
class _ThinkingConfig:
    """What `thinking` asks for, besides an effort or a budget."""

    is_adaptive: bool = False  # The model may think, and nothing bounds it.
    is_hidden: bool = False


def read_messages_body(body: Json, origin: Origin) -> MessagesBody:
    """Reads Anthropic's own fields, and then the ones that all dialects share."""
    reader = BodyReader(body, origin, _IGNORED)
    reader.refuse_unimplemented(_UNIMPLEMENTED)
    refuse_chat_only_fields(reader)
    if not reader.has("messages"):
        raise InvalidRequestError("messages", "is missing.")

    # These three may each set the effort, and a later one beats an earlier one.
    _take_output_config(reader)
    given = MessagesInput(reader)
    thinking = _take_thinking(reader)

    conversation = _take_conversation(reader, given.messages)
    if reader.has("stop_sequences"):
        stops = checks.items("stop_sequences", reader.take("stop_sequences"))
        reader.set_param("stop", stops, field="stop_sequences")
    tool_choice = _read_tool_choice(reader.take("tool_choice", {"type": "auto"}))
    used_tools = set(given.used_tools)
    if tool_choice.name is not None:
        used_tools.add(tool_choice.name)

    last = conversation.messages[-1]
    chat = reader.take_chat(
        conversation,
        tools=_read_tools(reader.take("tools", []), used_tools),
        tool_choice=tool_choice.choice,
        split_reasoning=True,
        # A client begins the answer by ending its messages with the assistant's.
        continues_by_default=last.role == "assistant" and not last.calls,
    )
    if not tool_choice.allows_parallel:
        chat = replace(chat, parallel_tool_calls=False)
    if thinking.is_adaptive:
        variables = {"enable_thinking": True, **(chat.template_kwargs or {})}
        chat = replace(chat, template_kwargs=variables)

    # Agents ask for the longest answer that any model may give, however long the prompt is.
    call = reader.finish([chat], fit_max_tokens=True)
    if call.params.max_tokens is None:
        raise InvalidRequestError("max_tokens", "is missing.")
    return MessagesBody(call, hides_thinking=thinking.is_hidden)


def _take_conversation(reader: BodyReader, messages: list[Message]) -> Conversation:
    """Applies `context_management` to the messages, and puts `system` before them."""
    num_kept_turns = _take_context_edits(reader)
    if not messages:
        raise InvalidRequestError("messages", "must not be empty.")
    if num_kept_turns is not None:
        # A user's message at the end opens a turn in which the assistant has not thought yet.
        if messages[-1].role == "user":
            num_kept_turns += 1
        messages = without_old_reasoning(messages, num_kept_turns)
    system = system_text("system", reader.take("system", ""))
    return Conversation(tuple(with_system("system", system, messages)))


def _take_context_edits(reader: BodyReader) -> int | None:
    """Returns how many of the last turns keep their thinking, or None if all of them do."""
    edits = reader.take_object("context_management").get("edits", [])
    kept_turns = []
    for where, edit in objects("context_management.edits", edits):
        if not string(where, edit, "type").startswith("clear_thinking"):
            reader.note(
                "context_management: only clear_thinking edits are applied; "
                "a prompt past the context is refused."
            )
            continue
        match edit.get("keep", {"value": 1}):
            case "all" | {"type": "all"}:
                pass
            case {"value": value}:
                kept_turns.append(checks.integer(f"{where}.keep.value", value, 1))
            case _:
                raise InvalidRequestError(f"{where}.keep", "must be all, or a number of turns.")
    return min(kept_turns, default=None)


def _read_tools(tools: object, used_names: set[str]) -> list[Json]:
    """Returns the tools that the model sees. A deferred one waits until something names it."""
    functions: dict[str, Json] = {}  # by the place of each in the body
    shown = []
    for where, tool in objects("tools", tools):
        functions[where] = _read_tool(where, tool)
        if not tool.get("defer_loading") or tool["name"] in used_names:
            shown.append(where)
    if not shown:  # With no tool to search with, the model could never find the others.
        shown = list(functions)
    check_names((where, functions[where]["function"]["name"]) for where in shown)
    return [functions[where] for where in shown]


def _read_tool(where: str, tool: Json) -> Json:
    kind = tool.get("type", "custom")
    if kind != "custom":
        raise unimplemented(f"{where}.type", kind, "only tools with an input_schema are")
    check_direct_calls(where, tool)
    schema = expect(f"{where}.input_schema", tool.get("input_schema"), dict)
    field = f"{where}.input_examples"
    examples = [
        f"Example input: {checks.dump_json(field, example)}"
        for example in checks.items(field, tool.get("input_examples", []))
    ]
    description = tool_description(where, tool, "\n".join(examples))
    return function_tool(string(where, tool, "name"), description, schema, tool.get("strict"))


def _read_tool_choice(value: object) -> _ToolChoice:
    choice = present("tool_choice", value)
    flag = "disable_parallel_tool_use"
    allows_parallel = not checks.flag(f"tool_choice.{flag}", choice.get(flag, False))
    match choice:
        case {"type": "auto" | "none" as kind}:
            return _ToolChoice(kind, allows_parallel)
        case {"type": "any"}:
            return _ToolChoice("required", allows_parallel)
        case {"type": "tool", "name": str(name)}:
            function = {"type": "function", "function": {"name": name}}
            return _ToolChoice(function, allows_parallel, name)
    raise InvalidRequestError("tool_choice", "must be auto, any, none, or a named tool.")


def _take_output_config(reader: BodyReader) -> None:
    config = reader.take_object("output_config")
    if "effort" in config:
        reader.set_effort(config["effort"], "output_config.effort")
    if "task_budget" in config:
        reader.note("output_config.task_budget: is not applied; only max_tokens bounds an answer.")
    older_format = reader.take("output_format")
    match config.get("format", older_format):
        case {"type": "json_schema", "schema": dict(schema)}:
            reader.set_format("output_config.format", "json_schema", schema)
        case None:
            pass
        case _:
            raise InvalidRequestError("output_config.format", "must be json_schema, with a schema.")


def _take_thinking(reader: BodyReader) -> _ThinkingConfig:
    if not reader.has("thinking"):
        return _ThinkingConfig()
    thinking = reader.take_object("thinking")
    is_adaptive = False
    match thinking:
        case {"type": "disabled"}:
            reader.set_effort("none", "thinking")
        case {"type": "enabled", "budget_tokens": int(budget)}:
            reader.set_param("thinking_token_budget", budget, field="thinking.budget_tokens")
        case {"type": "adaptive" | "between_tools"}:
            is_adaptive = True
        case _:
            problem = "must be disabled, adaptive, or enabled with budget_tokens."
            raise InvalidRequestError("thinking", problem)
    # `updates` and `titles` ask for less than the whole text, and no model here writes either.
    display = one_of("thinking.display", thinking.get("display", "summarized"), _DISPLAYS)
    return _ThinkingConfig(is_adaptive, is_hidden=display != "summarized")
