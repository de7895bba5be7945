"""Joins JSON schemas that apply together, as the parts of an `allOf` do, into one.

    {"type": "number", "minimum": 5}  and  {"type": ["integer", "null"], "minimum": 1}
    give  {"type": "integer", "minimum": 5}

It looks only at their tops. Two schemas for one key become an `allOf`, which is joined in its turn.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

from warmfleet.api.limits import MAX_SCHEMA_WIDTH
from warmfleet.chat.tools import Schema

# A keyword of ours. It names one that two parts both have, and that cannot be written as one. The
# joined schema has only one of the two, so it may allow more than they do together.
INEXACT = "x-inexact"

_TIGHTER: dict[str, Callable[[Any, Any], Any]] = {
    **dict.fromkeys(("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties"), max),
    **dict.fromkeys(("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties"), min),
}
_UNJOINABLE = ("pattern", "format", "multipleOf", "patternProperties", "prefixItems")
_NUMBERS = (int, float)


def joined(outer: Schema, inner: Schema) -> dict[str, Any]:
    """Returns a schema for the values that fit both. If none does, its `type` or `enum` is []."""
    result = {**outer, **inner}
    if not outer:
        return result
    for key in ("required", "allOf"):
        if isinstance(outer.get(key), list) and isinstance(inner.get(key), list):
            _check_width(key, outer[key], inner[key])
            result[key] = outer[key] + inner[key]
    for key in outer.keys() & inner.keys():
        first, second = outer[key], inner[key]
        if key in _TIGHTER and type(first) in _NUMBERS and type(second) in _NUMBERS:
            result[key] = _TIGHTER[key](first, second)
        elif key == "type":
            result[key] = _common_types(first, second)
        elif key in ("anyOf", "oneOf", "$ref") and isinstance(result.get("allOf", []), list):
            result["allOf"] = [*result.get("allOf", []), {key: first}]  # It waits for its turn.
        elif key in _UNJOINABLE and first is not second and first != second:
            result[INEXACT] = key
    for join in (_joined_values, _joined_keys, _joined_items):
        result.update(join(outer, inner))
    return result


def constants(schema: Schema) -> list[Any] | None:
    """Returns the values that a schema lists as its `const` or its `enum`, if it has either."""
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else None


def _common_types(first: object, second: object) -> object:
    """Returns the `type` that both allow. An integer is also a number."""
    ours, theirs = (each if isinstance(each, list) else [each] for each in (first, second))
    _check_width("types", ours, theirs)
    common = [name for name in ours if name in theirs]
    for narrow, wide in ((ours, theirs), (theirs, ours)):
        if "integer" in narrow and "number" in wide and "integer" not in common:
            common.append("integer")
    return common[0] if len(common) == 1 else common


def _joined_values(outer: Schema, inner: Schema) -> Schema:
    """Returns the keywords that list the values which both schemas list."""
    ours, theirs = constants(outer), constants(inner)
    if ours is None or theirs is None:
        return {}
    _check_width("values", ours, theirs)
    allowed = {json.dumps(value, sort_keys=True) for value in theirs}
    common = [value for value in ours if json.dumps(value, sort_keys=True) in allowed]
    if len(common) == 1:
        return {"enum": common, "const": common[0]}
    return {"enum": common}


def _joined_keys(outer: Schema, inner: Schema) -> Schema:
    """Returns `properties` and `additionalProperties`. To each part, the other's keys are extra."""
    ours, theirs = (each.get("properties", {}) for each in (outer, inner))
    if not (isinstance(ours, Mapping) and isinstance(theirs, Mapping)):
        return {}
    our_rest, their_rest = (each.get("additionalProperties", True) for each in (outer, inner))
    result: dict[str, Any] = {}
    if our_rest is not True or their_rest is not True:
        result["additionalProperties"] = _both(our_rest, their_rest)
    we_limit_keys = bool(ours) or our_rest is not True
    they_limit_keys = bool(theirs) or their_rest is not True
    if (ours and they_limit_keys) or (theirs and we_limit_keys):
        _check_width("properties", ours, theirs)
        result["properties"] = {
            key: _both(ours.get(key, our_rest), theirs.get(key, their_rest))
            for key in {**ours, **theirs}
        }
    for one, other_rest in ((outer, their_rest), (inner, our_rest)):
        if "patternProperties" in one and other_rest is not True:
            result[INEXACT] = "patternProperties"
    return result


def _joined_items(outer: Schema, inner: Schema) -> Schema:
    """Returns `items`. A tuple's first items cannot be joined with another part's rule for all."""
    for one, other in ((outer, inner), (inner, outer)):
        is_tuple = "prefixItems" in one or isinstance(one.get("items"), list)
        if is_tuple and "items" in other:
            return {INEXACT: "items"}
    if "items" in outer and "items" in inner:
        return {"items": _both(outer["items"], inner["items"])}
    return {}


def _both(first: object, second: object) -> object:
    """Returns a schema for what fits both, and one of them wherever that will do."""
    if first is second or first is False or second is True:
        return first
    if first is True or second is False:
        return second
    return {"allOf": [first, second]}


def _check_width(name: str, first: Any, second: Any) -> None:
    if len(first) + len(second) > MAX_SCHEMA_WIDTH:
        raise ValueError(f"a schema joins more than {MAX_SCHEMA_WIDTH} {name}")
