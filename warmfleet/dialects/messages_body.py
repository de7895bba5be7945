"""Rewrites a body of Anthropic's Messages API as one of chat completions."""

import json
import re
from dataclasses import dataclass
from itertools import groupby

from warmfleet.api import checks
from warmfleet.api.limits import MAX_MESSAGE_BYTES
from warmfleet.core.errors import InvalidRequestError
from warmfleet.dialects.json_body import (
    Json,
    expect,
    objects,
    one_of,
    optional_string,
    present,
    refuse_unimplemented,
    string,
    unimplemented,
)
from warmfleet.dialects.retention import cache_parameters
from warmfleet.dialects.transcript import (
    Block,
    ContentPiece,
    Transcript,
    chat_tool,
    check_direct_calls,
    texts,
    tool_description,
    typed_parts,
    unpack_text,
    with_system,
    without_old_reasoning,
)

# Reads the `messages` and `system` of Anthropic's Messages API as chat's messages.

# Coding agents put it first, and change it on every request.
_BILLING_LINE = re.compile(r"\A\s*x-anthropic-billing-header[^\n]*\n*")

_NO_CITATIONS = "citations: the model sees the sources, but its answer has no citations."


def system_text(field: str, content: object) -> str:
    """Returns the text of a system prompt, without the line that would defeat the cache."""
    kept = (_BILLING_LINE.sub("", text) for text in texts(field, content, ["text"]))
    return "\n".join(filter(None, kept))


class MessagesInput:
    """Holds a body's conversation, and what that conversation says about the rest of the body."""

    def __init__(self, messages: object) -> None:
        self.used_tools: set[str] = set()  # the names that it refers to or calls
        self.effort: object = None  # of the last system message that sets one
        self.notes: list[str] = []
        self._transcript = Transcript()
        listed = list(objects("messages", messages))
        # Messages in a row from one role are one turn.
        for role, run in groupby(_still_shown(listed), lambda each: each[1]["role"]):
            if role == "system":
                self._add_system_turn(list(run))
                continue
            blocks = [
                block
                for where, message in run
                for block in typed_parts(f"{where}.content", message.get("content"), "text")
            ]
            if role == "assistant":
                self._add_assistant_turn(blocks)
            else:
                self._add_user_turn(blocks)
        self.messages = self._transcript.messages()

    def _add_system_turn(self, messages: list[tuple[str, Json]]) -> None:
        pieces: list[ContentPiece] = []
        for where, message in messages:
            config = present(f"{where}.output_config", message.get("output_config", {}))
            self.effort = config.get("effort", self.effort)
            if text := system_text(f"{where}.content", message.get("content", "")):
                pieces.append(text)
        if pieces:
            self._transcript.add("system", pieces)

    def _add_assistant_turn(self, blocks: list[tuple[str, Json]]) -> None:
        for where, block in blocks:
            match block.get("type"):
                case "thinking":
                    # With `display: "omitted"`, the thinking travels in the signature.
                    text = string(where, block, "thinking") or unpack_text(block.get("signature"))
                    self._transcript.say(Block("reasoning", [text or ""]))
                case "redacted_thinking":  # Only the service that wrote it can read it.
                    self._transcript.say(Block("reasoning"))
                case "tool_use":
                    self._transcript.say(self._call(where, block))
                case _:
                    self._transcript.say_content(self._pieces(where, block))

    def _call(self, where: str, block: Json) -> Block:
        refuse_unimplemented(where, block, {"toolset_name": ()})
        arguments = expect(f"{where}.input", block.get("input", {}), dict)
        checks.json_size(f"{where}.input", arguments, MAX_MESSAGE_BYTES)
        name = string(where, block, "name")
        self.used_tools.add(name)
        text = json.dumps(arguments, ensure_ascii=False)
        return Block("call", [text], name, string(where, block, "id"))

    def _add_user_turn(self, blocks: list[tuple[str, Json]]) -> None:
        """Adds the results first, since templates want them right after their calls."""
        said: list[ContentPiece] = []
        for where, block in blocks:
            if block.get("type") == "tool_result":
                self._add_result(where, block)
            else:
                said += self._pieces(where, block)
        if said or not blocks:
            self._transcript.add("user", said)

    def _add_result(self, where: str, block: Json) -> None:
        refuse_unimplemented(where, block, {"toolset_name": ()})
        status = block.get("status", "completed")
        if status not in ("completed", "failed"):
            raise unimplemented(f"{where}.status", status, "completed and failed are")
        parts = typed_parts(f"{where}.content", block.get("content", ""), "text")
        pieces = [piece for at, part in parts for piece in self._pieces(at, part)]
        if status == "failed" or block.get("is_error"):
            has_text = pieces and isinstance(pieces[0], str)
            pieces = [f"Error: {pieces[0]}", *pieces[1:]] if has_text else ["Error:", *pieces]
        self._transcript.add("tool", pieces, tool_call_id=string(where, block, "tool_use_id"))

    def _pieces(self, where: str, block: Json) -> list[ContentPiece]:
        """Reads a block that may stand in a message or in a tool's result."""
        match kind := string(where, block, "type"):
            case "text" | "image":
                return [_text_or_image(where, block)]
            case "tool_reference":
                name = string(where, block, "tool_name")
                self.used_tools.add(name)
                return [f"The tool {name} can now be called."]
            case "document":
                labels = self._labels(where, block, "title", "context")
                return [*labels, *_document(f"{where}.source", block.get("source"))]
            case "search_result":
                labels = self._labels(where, block, "title", "source")
                return [*labels, *texts(f"{where}.content", block.get("content"), ["text"])]
        raise unimplemented(f"{where}.type", kind, "no block of that type can stand here")

    def _labels(self, where: str, source: Json, *names: str) -> list[str]:
        """Returns the lines that introduce a document or a search result."""
        if present(f"{where}.citations", source.get("citations", {})).get("enabled"):
            self.notes.append(_NO_CITATIONS)
        values = {name: optional_string(where, source, name) for name in names}
        return [f"{name.capitalize()}: {value}" for name, value in values.items() if value]


def _still_shown(messages: list[tuple[str, Json]]) -> list[tuple[str, Json]]:
    """Checks the roles, and empties each system message whose `clear_at` has come."""
    shown = []
    has_later_user = False
    for where, message in reversed(messages):
        role = one_of(f"{where}.role", message.get("role"), ("user", "assistant", "system"))
        for name in ("clear_at", "output_config"):
            if name in message and role != "system":
                raise InvalidRequestError(f"{where}.{name}", "is only for a system message.")
        clear_at = message.get("clear_at", "never")
        one_of(f"{where}.clear_at", clear_at, ("never", "next_user_message"))
        is_cleared = has_later_user and clear_at == "next_user_message"
        shown.append((where, message | {"content": ""} if is_cleared else message))
        has_later_user |= role == "user"
    return shown[::-1]


def _text_or_image(where: str, block: Json) -> ContentPiece:
    if one_of(f"{where}.type", block.get("type"), ("text", "image")) == "image":
        return {"type": "image"}
    return string(where, block, "text")


def _document(where: str, value: object) -> list[ContentPiece]:
    source = present(where, value)
    match source.get("type"):
        case "text":
            return [string(where, source, "data")]
        case "content":
            parts = typed_parts(f"{where}.content", source.get("content"), "text")
            return [_text_or_image(at, part) for at, part in parts]
    return [{"type": "file"}]


# Rewrites a body of Anthropic's Messages API as one of chat completions.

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
