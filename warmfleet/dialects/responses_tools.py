"""Reads the tools of OpenAI's Responses API as chat's, and writes them back for the response."""

from dataclasses import dataclass

from warmfleet.api import checks
from warmfleet.dialects.json_body import Json, objects, one_of, present, string, unimplemented
from warmfleet.dialects.transcript import (
    chat_tool,
    check_direct_calls,
    tool_description,
)

SEARCH_TOOL = "tool_search"  # the function that stands for a client's own tool search

_MAX_NAME_CHARS = 256


@dataclass(frozen=True, slots=True)
class OfferedTool:
    """A tool as the model is offered it, with what a call to it looks like to the client."""

    chat: Json  # an entry of chat's `tools`
    call_fields: Json  # the `type`, `name` and `namespace` of an output item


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

    def __init__(self, tools: object, loaded: dict[str, OfferedTool]) -> None:
        self.repeated: list[Json] = []  # what the response says of `tools`
        self._loaded = loaded
        self._declared: list[tuple[str, OfferedTool]] = []
        listed = list(objects("tools", tools))
        # With no tool to search with, the model could never find a deferred one.
        defers = any(tool.get("type") == "tool_search" for _, tool in listed)
        for where, tool in listed:
            members = _members(where, tool, skips_deferred=defers)
            self._declared += [(member.name, member.offered) for member in members]
            # Only what reaches the prompt is repeated, so the context bounds what is stored.
            repeated = [_repeated(member.where, member.fields) for member in members]
            if repeated and tool["type"] == "namespace":
                head = {"type": "namespace", "name": tool["name"]}
                repeated = [head | {"description": tool.get("description", ""), "tools": repeated}]
            self.repeated += repeated

    def load(self, field: str, tools: object) -> list[str]:
        """Adds the tools of an input item, and returns the names that the model sees."""
        members = [each for where, tool in objects(field, tools) for each in _members(where, tool)]
        self._loaded |= {member.name: member.offered for member in members}
        return [member.name for member in members]

    def loaded(self) -> dict[str, OfferedTool]:
        """Returns the tools that only input items brought, now or on an earlier turn."""
        declared_names = {name for name, _ in self._declared}
        return {name: tool for name, tool in self._loaded.items() if name not in declared_names}

    def offered(self) -> list[tuple[str, OfferedTool]]:
        """Returns each tool that the model sees, after the name that it sees."""
        return [*self._declared, *self.loaded().items()]


def full_name(where: str, item: Json) -> str:
    """Returns the name under which the model knows a tool: `NAMESPACE__NAME`, or just its own."""
    name = string(where, item, "name")
    return f"{string(where, item, 'namespace')}__{name}" if item.get("namespace") else name


def _members(where: str, tool: Json, skips_deferred: bool = False) -> list[_ReadTool]:
    """Reads one tool, or each tool of a namespace."""
    if tool.get("type") == "tool_search":
        return [_ReadTool(where, tool, SEARCH_TOOL, _search_tool(where, tool))]
    listed = [(where, tool)]
    introduction = ""
    if tool.get("type") == "namespace":
        namespace = checks.text(f"{where}.name", tool.get("name"), _MAX_NAME_CHARS)
        inner = objects(f"{where}.tools", tool.get("tools"))
        listed = [(at, member | {"namespace": namespace}) for at, member in inner]
        if about := tool_description(where, tool):
            introduction = f"About the tools of {namespace}: {about}"
    members = []
    for at, member in listed:
        name = _checked_name(at, member)
        if not (skips_deferred and member.get("defer_loading")):
            members.append(_ReadTool(at, member, name, _offer(at, member, introduction)))
            introduction = ""  # The model needs to read it only once.
    return members


def _repeated(where: str, tool: Json) -> Json:
    """Writes a tool as a response repeats it, with every field that Open Responses requires."""
    head = {"type": tool["type"], "description": tool.get("description")}
    if tool["type"] == "tool_search":
        return head | {"execution": "client", "parameters": tool.get("parameters")}
    head["name"] = tool["name"]
    if tool["type"] == "custom":
        return head | {"format": _custom_format(where, tool)}
    return head | {"parameters": tool.get("parameters"), "strict": bool(tool.get("strict"))}


def _checked_name(where: str, tool: Json) -> str:
    if (kind := string(where, tool, "type")) not in ("function", "custom"):
        hint = "only function and custom tools, which the client runs, are"
        raise unimplemented(f"{where}.type", kind, hint)
    checks.text(f"{where}.name", tool.get("name"), _MAX_NAME_CHARS)
    return full_name(where, tool)


def _offer(where: str, tool: Json, introduction: str) -> OfferedTool:
    check_direct_calls(where, tool)
    name = full_name(where, tool)
    names = {key: tool[key] for key in ("name", "namespace") if tool.get(key)}
    returns = ""
    if "output_schema" in tool:
        schema = checks.dump_json(f"{where}.output_schema", tool["output_schema"])
        returns = f"Its result has this JSON schema: {schema}"
    description = tool_description(where, tool, returns, introduction)
    if tool["type"] == "function":
        function = chat_tool(name, description, tool.get("parameters"), tool.get("strict"))
        return OfferedTool(function, {"type": "function_call", **names})
    shape = _custom_format(where, tool)
    if shape["type"] == "grammar":
        shape = {"type": shape.pop("type"), "grammar": shape}
    custom = {"name": name, "description": description, "format": shape}
    return OfferedTool({"type": "custom", "custom": custom}, {"type": "custom_tool_call", **names})


def _custom_format(where: str, tool: Json) -> Json:
    where = f"{where}.format"
    shape = present(where, tool.get("format", {"type": "text"}))
    if one_of(f"{where}.type", shape.get("type"), ("text", "grammar")) == "text":
        return {"type": "text"}
    return {"type": "grammar"} | {name: shape.get(name) for name in ("syntax", "definition")}


def _search_tool(where: str, tool: Json) -> OfferedTool:
    if (execution := tool.get("execution", "server")) != "client":
        raise unimplemented(f"{where}.execution", execution, "a search that the client runs is")
    function = chat_tool(SEARCH_TOOL, tool_description(where, tool), tool.get("parameters"), None)
    return OfferedTool(function, {"type": "tool_search_call", "execution": "client"})


def read_tool_choice(choice: object) -> tuple[object, object]:
    """Returns `tool_choice` as chat takes it, and as the response repeats it."""
    if not isinstance(choice, dict):
        return choice, choice
    if choice.get("type") != "allowed_tools":
        return _chosen("tool_choice", present("tool_choice", choice))
    pairs = [_chosen(*each) for each in objects("tool_choice.tools", choice.get("tools"))]
    mode = choice.get("mode") or "auto"
    allowed = {"mode": mode, "tools": [chat for chat, _ in pairs]}
    repeated = {"type": "allowed_tools", "mode": mode, "tools": [own for _, own in pairs]}
    return {"type": "allowed_tools", "allowed_tools": allowed}, repeated


def _chosen(where: str, tool: Json) -> tuple[Json, Json]:
    chat = {"type": "function", "function": {"name": _checked_name(where, tool)}}
    return chat, {key: tool[key] for key in ("type", "name", "namespace") if tool.get(key)}
