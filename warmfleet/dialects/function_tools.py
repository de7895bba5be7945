"""Writes the tools of Messages and Responses as the functions that a template is shown."""

from collections.abc import Iterable

from warmfleet.api import checks
from warmfleet.core.errors import InvalidRequestError
from warmfleet.dialects.json_body import Json, string
from warmfleet.dialects.transcript import paragraphs


def function_tool(name: str, description: str | None, schema: object, is_strict: object) -> Json:
    """Writes a function in the order that chat's clients do, so that dialects share prefixes."""
    function: Json = {"name": name}
    if description is not None:
        function["description"] = description
    if schema is not None:
        function["parameters"] = schema
    if is_strict:
        function["strict"] = is_strict
    return {"type": "function", "function": function}


def tool_description(where: str, tool: Json, *additions: str) -> str | None:
    """Returns a tool's description, followed by what a function has no field for."""
    if "description" not in tool and not any(additions):
        return None
    own = string(where, tool, "description") if "description" in tool else ""
    return paragraphs([own, *additions])


def check_names(named: Iterable[tuple[str, str]]) -> None:
    """Refuses a tool that a call could not name. Each comes as its place and its name."""
    seen: set[str] = set()
    for where, name in named:
        if not name or name in seen:
            raise InvalidRequestError(f"{where}.name", "is empty or repeats another.")
        seen.add(name)


def check_direct_calls(where: str, tool: Json) -> None:
    """Refuses a tool that may be called only from code, which a server would have to run."""
    field = f"{where}.allowed_callers"
    callers = checks.items(field, tool.get("allowed_callers", []))
    if callers and "direct" not in callers:
        problem = "must include direct; calls from code are not implemented."
        raise InvalidRequestError(field, problem)
