"""Checks a chat's tools and `tool_choice`, and says which calls its answer may hold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from warmfleet.api import checks
from warmfleet.api.limits import MAX_CHAT_ITEMS, MAX_TOOLS
from warmfleet.api.request import Chat
from warmfleet.core.errors import InvalidRequestError

Schema: TypeAlias = Mapping[str, Any]

_NO_PARAMETERS = {"type": "object", "properties": {}}


@dataclass(frozen=True, slots=True)
class ToolUse:
    """The calls that an answer may hold, or must."""

    schemas: Mapping[str, Schema]  # of the arguments, for each tool that may be called
    required: bool = False
    parallel: bool = True
    strict: frozenset[str] = frozenset()  # tools whose arguments must fit even in a free answer
    barred: frozenset[str] = frozenset()  # tools that the model is shown, and may not call


def tool_use(chat: Chat) -> ToolUse | None:
    """Returns the calls that a chat's answer may hold, or None if no tool may be called."""
    tools = () if chat.tools is None else checks.items("tools", chat.tools, MAX_CHAT_ITEMS)
    parallel = checks.flag("parallel_tool_calls", chat.parallel_tool_calls)
    if chat.tool_choice is None:
        return _unchecked_use(tools, parallel) if tools else None
    functions = _checked_functions(tools)
    match chat.tool_choice:
        case "none":
            return None
        case "auto" | "required" as mode:
            allowed = list(functions)
        case {"type": "function"}:
            mode = "required"
            allowed = _chosen_names([chat.tool_choice], functions)
            parallel = False
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(listed)},
        }:
            allowed = _chosen_names(listed, functions)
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
        strict=_strict_names(functions).intersection(allowed),
        barred=frozenset(functions.keys() - allowed),
    )


def _unchecked_use(tools: Sequence[Any], parallel: bool) -> ToolUse:
    """Allows a call to any tool that can be understood, for a chat that has no `tool_choice`."""
    functions = _any_functions(tools)
    schemas = {name: _schema(function) for name, function in functions.items()}
    return ToolUse(schemas, parallel=parallel, strict=_strict_names(functions))


def may_be_enforced(chat: Chat) -> bool:
    """Takes a quick look at a chat that nothing has checked, to see if it may need a grammar."""
    if chat.tool_choice == "none" or not isinstance(chat.tools, Sequence):
        return False
    if chat.tool_choice not in (None, "auto") or len(chat.tools) > MAX_TOOLS:
        return True
    return bool(_strict_names(_any_functions(chat.tools)))


def _strict_names(functions: Mapping[str, Mapping[str, Any]]) -> frozenset[str]:
    return frozenset(name for name, each in functions.items() if each.get("strict") is True)


def _schema(function: Mapping[str, Any]) -> Schema:
    """Returns the schema of a function's arguments, which always describes an object."""
    schema = function.get("parameters")
    if not schema or not isinstance(schema, Mapping):
        schema = _NO_PARAMETERS
    return {"type": "object", **schema}


def _any_functions(tools: Sequence[Any]) -> dict[str, Mapping[str, Any]]:
    """Returns those tools that can be understood, in whatever shape their template takes."""
    functions = (tool.get("function", tool) for tool in tools if isinstance(tool, Mapping))
    return {
        function["name"]: function
        for function in functions
        if isinstance(function, Mapping) and isinstance(function.get("name"), str)
    }


def _checked_functions(tools: Sequence[Any]) -> dict[str, Mapping[str, Any]]:
    """Checks tools in OpenAI's shape, and returns their functions by name."""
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


def _chosen_names(listed: Sequence[Any], functions: Mapping[str, object]) -> list[str]:
    """Returns the names that `tool_choice` lists, each of which must be that of a function."""
    names = []
    for tool in checks.items("tool_choice", listed, MAX_TOOLS):
        match tool:
            case {"type": "function", "function": {"name": str(name)}} if name in functions:
                names.append(name)
            case _:
                raise InvalidRequestError("tool_choice", "must name functions that are in tools.")
    return names
