"""Turns `response_format`, vLLM's constraint fields and `tool_choice` into one constraint."""

from dataclasses import dataclass, fields
from typing import Any

from warmfleet.core.errors import InvalidRequestError
from warmfleet.frontend.limits import MAX_JSON_VALUES
from warmfleet.frontend.params import StructuredOutputsParams
from warmfleet.openai_api.codec import Json, decode_object, expect

MAX_TOOLS = 512

_KINDS = frozenset(field.name for field in fields(StructuredOutputsParams))
_FIELDS = ("response_format", "structured_outputs", "guided_json", "guided_regex", "guided_choice")
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True, slots=True)
class Constraint:
    field: str  # of the body, for error messages
    params: StructuredOutputsParams


@dataclass(frozen=True, slots=True)
class ToolUse:
    schemas: dict[str, Json]  # of the arguments, for each tool that may be called
    required: bool
    parallel: bool
    barred: frozenset[str] = frozenset()  # tools that the model is shown, and may not call


def take_constraint(body: Json) -> Constraint | None:
    """Removes the fields that constrain an answer from `body`. At most one may."""
    found = [
        Constraint(field, params)
        for field in _FIELDS
        if field in body and (params := _constraint(field, body.pop(field)))
    ]
    if len(found) > 1:
        raise InvalidRequestError(found[1].field, f"cannot be set along with {found[0].field}.")
    return found[0] if found else None


def _constraint(field: str, value: Any) -> StructuredOutputsParams | None:
    if field.startswith("guided_"):
        return StructuredOutputsParams(**{field.removeprefix("guided_"): value})
    value = expect(field, value, dict)
    if field == "structured_outputs":
        for name in value.keys() - _KINDS:
            if value[name] not in (None, False):
                raise InvalidRequestError(f"{field}.{name[:100]}", "is not implemented.")
        return StructuredOutputsParams(**{name: value.get(name) for name in _KINDS})
    match value.get("type"):
        case "text":
            return None
        case "json_object":
            return StructuredOutputsParams(json_object=True)
        case "json_schema":
            wrapper = expect(f"{field}.json_schema", value.get("json_schema"), dict)
            if (schema := wrapper.get("schema")) is None:
                return StructuredOutputsParams(json_object=True)
            return StructuredOutputsParams(json=expect(f"{field}.json_schema.schema", schema, dict))
    raise InvalidRequestError(f"{field}.type", "must be text, json_object or json_schema.")


def take_tool_use(body: Json) -> ToolUse | None:
    """Removes `tool_choice` and `parallel_tool_calls`. None when no tool may be called."""
    schemas = _tool_schemas(body.get("tools", []))
    parallel = expect("parallel_tool_calls", body.pop("parallel_tool_calls", True), bool)
    match choice := body.pop("tool_choice", "auto"):
        case "none":
            return None
        case "auto" | "required":
            mode, allowed = choice, schemas
        case {"type": "function"}:
            mode, allowed, parallel = "required", _chosen([choice], schemas), False
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(listed)},
        }:
            allowed = _chosen(listed, schemas)
        case _:
            problem = "must be none, auto, required, a named function or allowed_tools."
            raise InvalidRequestError("tool_choice", problem)
    if mode == "required" and not allowed:
        raise InvalidRequestError("tool_choice", "requires a call, but there are no tools.")
    barred = frozenset(schemas.keys() - allowed)
    return ToolUse(allowed, mode == "required", parallel, barred) if allowed else None


def _chosen(listed: list[Any], schemas: dict[str, Json]) -> dict[str, Json]:
    chosen = {}
    for tool in listed:
        match tool:
            case {"type": "function", "function": {"name": str(name)}} if name in schemas:
                chosen[name] = schemas[name]
            case _:
                raise InvalidRequestError("tool_choice", "must name functions that are in tools.")
    return chosen


def _tool_schemas(tools: object) -> dict[str, Json]:
    listed = expect("tools", tools, list)
    if len(listed) > MAX_TOOLS:
        raise InvalidRequestError("tools", f"has {len(listed)} entries; the limit is {MAX_TOOLS}.")
    schemas = {}
    for index, tool in enumerate(listed):
        field = f"tools[{index}]"
        if expect(field, tool, dict).get("type", "function") != "function":
            raise InvalidRequestError(f"{field}.type", "only function is implemented.")
        function = expect(f"{field}.function", tool.get("function"), dict)
        name = expect(f"{field}.function.name", function.get("name"), str)
        if not name or name in schemas:
            raise InvalidRequestError(f"{field}.function.name", "is empty or repeats another.")
        schema = function.get("parameters") or _NO_PARAMETERS
        schemas[name] = {"type": "object"} | expect(f"{field}.function.parameters", schema, dict)
    return schemas


def with_tools(answer: Constraint | None, tools: ToolUse) -> Constraint | None:
    """A required call replaces the answer's constraint. An optional one joins a schema."""
    if tools.required:
        return Constraint("tools", StructuredOutputsParams(json=_calls_schema(tools)))
    if answer is None:
        return None
    schema = {"type": "object"} if answer.params.json_object else answer.params.json
    if schema is None or answer.params.regex is not None or answer.params.choice is not None:
        return answer
    if isinstance(schema, str):
        schema = decode_object(schema, answer.field, MAX_JSON_VALUES)
    either = _calls_schema(tools)
    either["anyOf"].append(_embedded(expect(answer.field, schema, dict), "answer"))
    return Constraint(answer.field, StructuredOutputsParams(json=either))


def _calls_schema(tools: ToolUse) -> Json:
    """One call, or a list of calls, in the shape that `ToolCallReader` reads."""
    calls = [
        {
            "type": "object",
            "properties": {"name": {"const": name}, "arguments": _embedded(schema, f"tool{index}")},
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for index, (name, schema) in enumerate(tools.schemas.items())
    ]
    call = {"$ref": "#/$defs/call"}
    several = [{"type": "array", "items": call, "minItems": 1}] if tools.parallel else []
    return {"$defs": {"call": {"anyOf": calls}}, "anyOf": [call, *several]}


def _embedded(schema: Json, name: str) -> Json:
    """With an id of its own, a schema's `#/...` references hold inside another."""
    return {"$id": f"urn:warmfleet:{name}"} | {k: v for k, v in schema.items() if k != "$schema"}
