"""Reads the tools of OpenAI's Responses API, and writes them back for the response."""

from collections.abc import Mapping
from dataclasses import dataclass

from warmfleet.api import checks
from warmfleet.dialects.custom_tools import read_grammar
from warmfleet.dialects.function_tools import (
    check_direct_calls,
    check_names,
    function_tool,
    tool_description,
)
from warmfleet.dialects.json_body import Json, objects, one_of, present, string, unimplemented

SEARCH_TOOL = "tool_search"  # the function that stands for a client's own tool search

_MAX_NAME_CHARS = 256


@dataclass(frozen=True, slots=True)
class OfferedTool:
    """A tool as the model is offered it. Records store it under these fields' names."""

    chat: Json  # the tool as an entry of a chat completion's `tools`
    call_fields: Json  # the `type`, `name` and `namespace` of an output item that calls it


@dataclass(frozen=True, slots=True)
class _ReadTool:
    """One tool of a body, which may have stood in a namespace."""

    where: str
    fields: Json
    name: str  # as the model sees it
    offered: OfferedTool


class ResponsesTools:
    """Collects the tools of one request: those of `tools`, and those that `input` items load.

    The latter are stored with the conversation, since a later turn does not send the items again.
    """

    def __init__(self, tools: object, loaded_earlier: Mapping[str, OfferedTool]) -> None:
        self.repeated: list[Json] = []  # what the response says of `tools`
        self._loaded = dict(loaded_earlier)
        listed = list(objects("tools", tools))
        # With no tool to search with, the model could never find a deferred one.
        can_search = any(tool.get("type") == "tool_search" for _, tool in listed)
        declared: list[_ReadTool] = []
        for where, tool in listed:
            members = _read_members(where, tool, skips_deferred=can_search)
            declared += members
            self.repeated += _repeated_entries(tool, members)
        check_names((member.where, member.name) for member in declared)
        self._declared = {member.name: member.offered for member in declared}

    def load(self, field: str, tools: object) -> list[str]:
        """Adds the tools of an input item, and returns the names that the model sees."""
        names = []
        for where, tool in objects(field, tools):
            for member in _read_members(where, tool):
                check_names([(member.where, member.name)])  # An item may load a tool again.
                self._loaded[member.name] = member.offered
                names.append(member.name)
        return names

    def loaded(self) -> dict[str, OfferedTool]:
        """Returns the tools that only input items brought, now or on an earlier turn."""
        return {name: tool for name, tool in self._loaded.items() if name not in self._declared}

    def offered(self) -> dict[str, OfferedTool]:
        """Returns each tool that the model sees, by the name that it sees."""
        return self._declared | self.loaded()


def full_name(where: str, item: Json) -> str:
    """Returns the name under which the model knows a tool: `NAMESPACE__NAME`, or just its own."""
    name = string(where, item, "name")
    if not item.get("namespace"):
        return name
    return f"{string(where, item, 'namespace')}__{name}"


def _read_members(where: str, tool: Json, skips_deferred: bool = False) -> list[_ReadTool]:
    """Reads one tool, or each tool of a namespace."""
    if tool.get("type") == "tool_search":
        return [_ReadTool(where, tool, name=SEARCH_TOOL, offered=_offer_search(where, tool))]
    listed = [(where, tool)]
    introduction = ""
    if tool.get("type") == "namespace":
        namespace = checks.text(f"{where}.name", tool.get("name"), _MAX_NAME_CHARS)
        inner = objects(f"{where}.tools", tool.get("tools"))
        listed = [(place, member | {"namespace": namespace}) for place, member in inner]
        about = tool_description(where, tool)
        if about:
            introduction = f"About the tools of {namespace}: {about}"
    members = []
    for place, member in listed:
        name = _checked_name(place, member)
        if skips_deferred and member.get("defer_loading"):
            continue
        offered = _offer(place, member, introduction)
        members.append(_ReadTool(place, member, name=name, offered=offered))
        introduction = ""  # The model needs to read it only once.
    return members


def _checked_name(where: str, tool: Json) -> str:
    """Returns the full name of a function or a custom tool, and refuses any other type."""
    kind = string(where, tool, "type")
    if kind not in ("function", "custom"):
        hint = "only function and custom tools, which the client runs, are"
        raise unimplemented(f"{where}.type", kind, hint)
    checks.text(f"{where}.name", tool.get("name"), _MAX_NAME_CHARS)
    return full_name(where, tool)


def _offer(where: str, tool: Json, introduction: str) -> OfferedTool:
    """Reads a function or a custom tool. `introduction` is added to its description."""
    check_direct_calls(where, tool)
    name = full_name(where, tool)
    names = {key: tool[key] for key in ("name", "namespace") if tool.get(key)}
    returns = ""
    if "output_schema" in tool:
        schema = checks.dump_json(f"{where}.output_schema", tool["output_schema"])
        returns = f"Its result has this JSON schema: {schema}"
    description = tool_description(where, tool, returns, introduction)

    if tool["type"] == "function":
        function = function_tool(name, description, _parameters(where, tool), tool.get("strict"))
        return OfferedTool(function, {"type": "function_call", **names})
    shape = _custom_format(where, tool)
    if shape["type"] == "grammar":
        grammar = {"syntax": shape["syntax"], "definition": shape["definition"]}
        shape = {"type": "grammar", "grammar": grammar}
    custom = {"name": name, "description": description, "format": shape}
    return OfferedTool({"type": "custom", "custom": custom}, {"type": "custom_tool_call", **names})


def _offer_search(where: str, tool: Json) -> OfferedTool:
    execution = tool.get("execution", "server")
    if execution != "client":
        raise unimplemented(f"{where}.execution", execution, "a search that the client runs is")
    description = tool_description(where, tool)
    function = function_tool(SEARCH_TOOL, description, _parameters(where, tool), is_strict=False)
    return OfferedTool(function, {"type": "tool_search_call", "execution": "client"})


def _parameters(where: str, tool: Json) -> object:
    """Returns the schema of a tool's arguments, which must be an object unless it is empty."""
    schema = tool.get("parameters")
    checks.mapping(f"{where}.parameters", schema or {})
    return schema


def _custom_format(where: str, tool: Json) -> Json:
    """Checks a custom tool's `format`, and returns it as the response repeats it."""
    where = f"{where}.format"
    shape = present(where, tool.get("format", {"type": "text"}))
    if one_of(f"{where}.type", shape.get("type"), ("text", "grammar")) == "text":
        return {"type": "text"}
    syntax, definition = read_grammar(where, shape)
    return {"type": "grammar", "syntax": syntax, "definition": definition}


def _repeated_entries(tool: Json, members: list[_ReadTool]) -> list[Json]:
    """Returns what a response says of one entry of `tools`.

    Only what reaches the prompt is repeated, so the context bounds what is stored.
    """
    repeated = [_repeated_tool(member.where, member.fields) for member in members]
    if not repeated or tool["type"] != "namespace":
        return repeated
    namespace = {
        "type": "namespace",
        "name": tool["name"],
        "description": tool.get("description", ""),
        "tools": repeated,
    }
    return [namespace]


def _repeated_tool(where: str, tool: Json) -> Json:
    """Writes a tool as a response repeats it, with every field that Open Responses requires."""
    head = {"type": tool["type"], "description": tool.get("description")}
    if tool["type"] == "tool_search":
        return head | {"execution": "client", "parameters": tool.get("parameters")}
    head["name"] = tool["name"]
    if tool["type"] == "custom":
        return head | {"format": _custom_format(where, tool)}
    return head | {"parameters": tool.get("parameters"), "strict": bool(tool.get("strict"))}


@dataclass(frozen=True, slots=True)
class ResponsesToolChoice:
    """A body's `tool_choice` in its two forms."""

    for_chat: object  # as `Chat.tool_choice` takes it
    repeated: object  # as the response repeats it


def read_tool_choice(choice: object) -> ResponsesToolChoice:
    """Reads `tool_choice`. The frontend checks a mode, and that each named tool exists."""
    if not isinstance(choice, dict):
        return ResponsesToolChoice(for_chat=choice, repeated=choice)
    if choice.get("type") != "allowed_tools":
        return _read_named_tool("tool_choice", present("tool_choice", choice))
    listed = objects("tool_choice.tools", choice.get("tools"))
    named = [_read_named_tool(where, tool) for where, tool in listed]
    mode = choice.get("mode") or "auto"
    allowed = {"mode": mode, "tools": [each.for_chat for each in named]}
    return ResponsesToolChoice(
        for_chat={"type": "allowed_tools", "allowed_tools": allowed},
        repeated={"type": "allowed_tools", "mode": mode, "tools": [e.repeated for e in named]},
    )


def _read_named_tool(where: str, tool: Json) -> ResponsesToolChoice:
    return ResponsesToolChoice(
        for_chat={"type": "function", "function": {"name": _checked_name(where, tool)}},
        repeated={key: tool[key] for key in ("type", "name", "namespace") if tool.get(key)},
    )
