"""Checks a chat's tools and `tool_choice`, and says which calls its answer may hold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from warmfleet.core.errors import InvalidRequestError
from warmfleet.frontend import checks
from warmfleet.frontend.limits import MAX_CHAT_ITEMS, MAX_TOOLS
from warmfleet.frontend.request import Chat

Schema: TypeAlias = Mapping[str, Any]

_NO_PARAMETERS = {"type": "object", "properties": {}}


@dataclass(frozen=True, slots=True)
class ToolUse:
    schemas: Mapping[str, Schema]  # of the arguments, for each tool that may be called
    required: bool = False
    parallel: bool = True
    strict: frozenset[str] = frozenset()  # tools whose arguments must fit even in a free answer
    barred: frozenset[str] = frozenset()  # tools that the model is shown, and may not call


def tool_use(chat: Chat) -> ToolUse | None:
    """None when no tool may be called."""
    tools = () if chat.tools is None else checks.items("tools", chat.tools, MAX_CHAT_ITEMS)
    parallel = checks.flag("parallel_tool_calls", chat.parallel_tool_calls)
    if chat.tool_choice is None:
        return ToolUse(_any_schemas(tools), parallel=parallel) if tools else None
    functions = _functions(tools)
    match choice := chat.tool_choice:
        case "none":
            return None
        case "auto" | "required":
            mode, allowed = choice, list(functions)
        case {"type": "function"}:
            mode, allowed, parallel = "required", _chosen([choice], functions), False
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(listed)},
        }:
            allowed = _chosen(listed, functions)
        case _:
            problem = "must be none, auto, required, a named function or allowed_tools."
            raise InvalidRequestError("tool_choice", problem)
    if mode == "required" and not allowed:
        raise InvalidRequestError("tool_choice", "requires a call, but there are no tools.")
    if not allowed:
        return None
    return ToolUse(
        {name: _schema(functions[name]) for name in allowed},
        required=mode == "required",
        parallel=parallel,
        strict=frozenset(name for name in allowed if functions[name].get("strict") is True),
        barred=frozenset(functions.keys() - allowed),
    )


def may_be_enforced(chat: Chat) -> bool:
    """A quick look, at a chat that nothing has checked."""
    if chat.tool_choice in (None, "none") or not isinstance(chat.tools, Sequence):
        return False
    functions = (t.get("function") for t in chat.tools[:MAX_TOOLS] if isinstance(t, Mapping))
    is_strict = any(isinstance(each, Mapping) and each.get("strict") for each in functions)
    return is_strict or chat.tool_choice != "auto"


def _schema(function: Mapping[str, Any]) -> Schema:
    schema = function.get("parameters")
    return {
        "type": "object",
        **(schema if schema and isinstance(schema, Mapping) else _NO_PARAMETERS),
    }


def _any_schemas(tools: Sequence[Any]) -> dict[str, Schema]:
    """Of tools in whatever shape their template takes, those that can be understood."""
    functions = (tool.get("function", tool) for tool in tools if isinstance(tool, Mapping))
    return {
        function["name"]: _schema(function)
        for function in functions
        if isinstance(function, Mapping) and isinstance(function.get("name"), str)
    }


def _functions(tools: Sequence[Any]) -> dict[str, Mapping[str, Any]]:
    functions: dict[str, Mapping[str, Any]] = {}
    for index, tool in enumerate(checks.items("tools", tools, MAX_TOOLS)):
        field = f"tools[{index}]"
        if checks.mapping(field, tool).get("type", "function") != "function":
            raise InvalidRequestError(f"{field}.type", "only function is implemented.")
        function = checks.mapping(f"{field}.function", tool.get("function"))
        name = checks.text(f"{field}.function.name", function.get("name"))
        if not name or name in functions:
            raise InvalidRequestError(f"{field}.function.name", "is empty or repeats another.")
        checks.mapping(f"{field}.function.parameters", function.get("parameters") or {})
        functions[name] = function
    return functions


def _chosen(listed: Sequence[Any], functions: Mapping[str, object]) -> list[str]:
    names = []
    for tool in checks.items("tool_choice", listed, MAX_TOOLS):
        match tool:
            case {"type": "function", "function": {"name": str(name)}} if name in functions:
                names.append(name)
            case _:
                raise InvalidRequestError("tool_choice", "must name functions that are in tools.")
    return names
