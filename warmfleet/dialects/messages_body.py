"""Rewrites a body of Anthropic's Messages API as one of chat completions."""

from dataclasses import dataclass

from warmfleet.core.errors import InvalidRequestError
from warmfleet.dialects.messages_input import MessagesInput, system_text
from warmfleet.dialects.transcript import (
    chat_tool,
    check_direct_calls,
    tool_description,
    with_system,
    without_old_reasoning,
)
from warmfleet.frontend import checks
from warmfleet.openai_api.codec import Json, expect
from warmfleet.openai_api.reading import (
    objects,
    one_of,
    present,
    refuse_unimplemented,
    string,
    unimplemented,
)
from warmfleet.openai_api.retention import cache_parameters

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
    chat: Json
    hides_thinking: bool
    notes: list[str]


def read_messages_body(body: Json) -> MessagesBody:
    """Takes out each field that is Anthropic's own. Chat's reader checks the ones that are left."""
    rest = {name: value for name, value in present("body", body).items() if name not in _IGNORED}
    rest |= cache_parameters(body)
    refuse_unimplemented("", rest, _UNIMPLEMENTED)
    if "messages" not in rest:
        raise InvalidRequestError("messages", "is missing.")
    conversation = MessagesInput(rest["messages"])
    notes = conversation.notes
    messages = _edited(conversation.messages, rest.pop("context_management", {}), notes)
    if not messages:
        raise InvalidRequestError("messages", "must not be empty.")
    rest["messages"] = with_system(system_text("system", rest.pop("system", "")), messages)
    if messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
        rest.setdefault("continue_final_message", True)  # The client has begun the answer.
    if "stop_sequences" in rest:
        rest["stop"] = checks.items("stop_sequences", rest.pop("stop_sequences"))
    chosen_tools = _take_tool_choice(rest)
    rest["tools"] = _tools(rest.get("tools", []), conversation.used_tools | chosen_tools)
    _take_output(rest, conversation.effort, notes)
    hides_thinking = _take_thinking(rest)
    return MessagesBody(rest, hides_thinking, notes)


def _edited(messages: list[Json], config: object, notes: list[str]) -> list[Json]:
    """Applies `context_management`. Only the edit that clears thinking is implemented."""
    edits = present("context_management", config).get("edits", [])
    kept_turns = []
    for where, edit in objects("context_management.edits", edits):
        if not string(where, edit, "type").startswith("clear_thinking"):
            notes.append(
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
    if not (kept_turns and messages):
        return messages
    # A user's message at the end opens a turn in which the assistant has not thought yet.
    num_unanswered = int(messages[-1]["role"] == "user")
    return without_old_reasoning(messages, min(kept_turns) + num_unanswered)


def _tools(tools: object, used_names: set[str]) -> list[Json]:
    """Returns the tools that the model sees. A deferred one waits until something names it."""
    shown, hidden = [], []
    for where, tool in objects("tools", tools):
        function = _tool(where, tool)
        if tool.get("defer_loading") and tool["name"] not in used_names:
            hidden.append(function)
        else:
            shown.append(function)
    return shown or hidden  # With no tool to search with, the model could never find the others.


def _tool(where: str, tool: Json) -> Json:
    if (kind := tool.get("type", "custom")) != "custom":
        raise unimplemented(f"{where}.type", kind, "only tools with an input_schema are")
    check_direct_calls(where, tool)
    schema = expect(f"{where}.input_schema", tool.get("input_schema"), dict)
    field = f"{where}.input_examples"
    examples = [
        f"Example input: {checks.dump_json(field, example)}"
        for example in checks.items(field, tool.get("input_examples", []))
    ]
    description = tool_description(where, tool, "\n".join(examples))
    return chat_tool(string(where, tool, "name"), description, schema, tool.get("strict"))


def _take_tool_choice(body: Json) -> set[str]:
    """Rewrites `tool_choice`, and returns the names of the tools that it asks for."""
    choice = present("tool_choice", body.pop("tool_choice", {"type": "auto"}))
    flag = "disable_parallel_tool_use"
    if checks.flag(f"tool_choice.{flag}", choice.get(flag, False)):
        body["parallel_tool_calls"] = False
    match choice:
        case {"type": "auto" | "none" | "any" as kind}:
            body["tool_choice"] = "required" if kind == "any" else kind
            return set()
        case {"type": "tool", "name": str(name)}:
            body["tool_choice"] = {"type": "function", "function": {"name": name}}
            return {name}
    raise InvalidRequestError("tool_choice", "must be auto, any, none, or a named tool.")


def _take_output(body: Json, later_effort: object, notes: list[str]) -> None:
    config = present("output_config", body.pop("output_config", {}))
    if (effort := later_effort or config.get("effort")) is not None:
        body["reasoning_effort"] = effort
    if "task_budget" in config:
        notes.append("output_config.task_budget: is not applied; only max_tokens bounds an answer.")
    match config.get("format", body.pop("output_format", None)):  # the older name
        case {"type": "json_schema", "schema": dict(schema)}:
            body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
        case None:
            pass
        case _:
            raise InvalidRequestError("output_config.format", "must be json_schema, with a schema.")


def _take_thinking(body: Json) -> bool:
    """Rewrites `thinking`, and returns whether the client wants the thinking's text left out."""
    if "thinking" not in body:
        return False
    thinking = present("thinking", body.pop("thinking"))
    match thinking:
        case {"type": "disabled"}:
            body["reasoning_effort"] = "none"
        case {"type": "enabled", "budget_tokens": int(budget)}:
            body["thinking_token_budget"] = budget
        case {"type": "adaptive" | "between_tools"}:
            variables = expect("chat_template_kwargs", body.get("chat_template_kwargs", {}), dict)
            body["chat_template_kwargs"] = {"enable_thinking": True, **variables}
        case _:
            problem = "must be disabled, adaptive, or enabled with budget_tokens."
            raise InvalidRequestError("thinking", problem)
    # `updates` and `titles` ask for less than the whole text, and no model here writes either.
    display = one_of("thinking.display", thinking.get("display", "summarized"), _DISPLAYS)
    return display != "summarized"
