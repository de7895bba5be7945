"""Turns `response_format` and vLLM's constraint fields into one constraint."""

from dataclasses import dataclass, fields
from typing import Any

from warmfleet.core.errors import InvalidRequestError
from warmfleet.frontend.params import StructuredOutputsParams
from warmfleet.openai_api.codec import Json, expect

_KINDS = frozenset(field.name for field in fields(StructuredOutputsParams))
_FIELDS = (
    "response_format",
    "structured_outputs",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
)


@dataclass(frozen=True, slots=True)
class Constraint:
    field: str  # of the body, for error messages
    params: StructuredOutputsParams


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
