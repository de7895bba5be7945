"""Answers the questions about a JSON schema that reading and enforcing a call raise."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from warmfleet.api.limits import MAX_SCHEMA_WIDTH
from warmfleet.chat.joined_schemas import constants, joined
from warmfleet.chat.tools import Schema

JSON_TYPES: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
    list: "array",
    dict: "object",
}

_MAX_STEPS = 256  # for one schema's alternatives; references can go round in circles
_QUICK_STEPS = 32  # on the event loop, for a schema whose size nothing has checked
_MAX_REFERENCE_CHARS = 1024
_MAX_KEYWORDS = 64
_JOINING = ("allOf", "anyOf", "oneOf", "$ref")
_CONDITIONAL = ("then", "else", "dependentSchemas", "dependencies")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_NESTING = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_LENGTH_TESTS = {"minLength": operator.ge, "maxLength": operator.le}
_BOUND_TESTS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}


def alternatives(schema: object, root: Schema, max_steps: int = _MAX_STEPS) -> Iterator[Schema]:
    """Yields schemas with no reference or union at their top, and with at most one type.

    For example, `{"type": ["string", "null"], "maxLength": 9}` gives one schema for each type, and
    both keep the `maxLength`. Raises `ValueError` for a schema that cannot be taken apart so.
    """
    # Each entry is a schema, and the keywords that it inherits from those around it.
    pending: list[tuple[object, Schema]] = [(schema, {})]
    for _ in range(max_steps):
        if not pending:
            return
        node, outer = pending.pop()
        if node is False:
            continue
        if not isinstance(node, Mapping) or len(node) > _MAX_KEYWORDS:
            node = {}
        merged = joined(outer, node)
        key = next((key for key in _JOINING if key in merged), None)
        if key is None and isinstance(merged.get("type"), list):
            key = "type"
        if key is None:
            if (fitted := _with_fitting_constants(merged)) is not None:
                yield fitted
            continue
        value = merged.pop(key)
        if key == "$ref":
            pending.append((resolve(value, root), merged))
        elif not isinstance(value, list) or len(value) > max_steps:
            raise ValueError(f"{key} must be a list of at most {max_steps} entries")
        elif key == "allOf":  # Merge its first entry now, and the others in later steps.
            rest = {"allOf": value[1:]} if value[1:] else {}
            pending.append((value[0] if value else {}, merged | rest))
        elif key == "type":
            pending += [({"type": name}, merged) for name in reversed(value)]
        else:
            pending += [(option, merged) for option in reversed(value)]
    raise ValueError("a schema has too many alternatives, or refers to itself")


def _with_fitting_constants(schema: dict[str, Any]) -> Schema | None:
    """Drops the listed values that the schema's other keywords forbid. None if no value is left."""
    values = constants(schema)
    if values is None or len(values) > MAX_SCHEMA_WIDTH:
        return schema
    if schema.get("enum") == []:  # `joined` found no common value, and may have left a `const`.
        return None
    fitting = [value for value in values if _fits(value, schema)]
    if not fitting:
        return None
    return schema if len(fitting) == len(values) else schema | {"enum": fitting}


def _fits(value: Any, schema: Schema) -> bool:
    """Tells whether a value has a schema's type, and is within its bounds or its lengths."""
    kind = JSON_TYPES.get(type(value))
    wanted = schema.get("type", kind)
    if kind in ("integer", "number"):
        has_type = wanted == "number" or (wanted == "integer" and value % 1 == 0)
        return has_type and _is_within(value, schema, _BOUND_TESTS)
    if kind == "string":
        return wanted == kind and _is_within(len(value), schema, _LENGTH_TESTS)
    return bool(wanted == kind)


def _is_within(size: float, schema: Schema, tests: Mapping[str, Callable[..., bool]]) -> bool:
    """Tells whether a number or a length passes each of `tests` that the schema has a limit for."""
    limited = (key for key in tests if type(schema.get(key)) in (int, float))
    return all(tests[key](size, schema[key]) for key in limited)


def resolve(reference: object, root: Schema) -> object:
    """Returns the part of `root` that a `$ref` points to. Raises `ValueError` if there is none."""
    if not isinstance(reference, str) or len(reference) > _MAX_REFERENCE_CHARS:
        raise ValueError(
            f"a reference must be a string of at most {_MAX_REFERENCE_CHARS} characters"
        )
    node: Any = root
    start, *path = reference.split("/")
    for step in path:
        # A JSON pointer writes "/" as "~1", and "~" as "~0".
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(node, list):
            node = node[int(key)] if key.isdecimal() and int(key) < len(node) else None
        else:
            node = node.get(key) if isinstance(node, Mapping) else None
    if start != "#" or node is None:
        raise ValueError(f"the reference {reference[:100]!r} leads nowhere")
    return node


def types_of(key: str, root: Schema) -> set[str]:
    """Returns the types that the argument `key` may have, or none if its schema does not say."""
    with contextlib.suppress(ValueError):
        for whole in alternatives(root, root, _QUICK_STEPS):
            properties = whole.get("properties")
            if isinstance(properties, Mapping) and key in properties:
                return _types_allowed(properties[key], root)
    return set()


def _types_allowed(schema: object, root: Schema) -> set[str]:
    """Returns the types of a schema's alternatives, or none if any of them allows every type."""
    found: set[str] = set()
    for each in alternatives(schema, root, _QUICK_STEPS):
        kind = each.get("type")
        if isinstance(kind, str):
            found.add(kind)
        elif values := constants(each):
            found.update(JSON_TYPES.get(type(value), "") for value in values[:_QUICK_STEPS])
        else:
            return set()
    return found


def embedded(schema: Schema, name: str) -> Schema:
    """Gives a schema an id of its own, so that its `#/...` references hold inside another."""
    return {"$id": f"urn:warmfleet:{name}"} | {k: v for k, v in schema.items() if k != "$schema"}


def allows_key(key: str, root: Schema) -> bool:
    """Tells whether the schema states the argument `key`. One that states none allows any."""
    states_keys = False
    with contextlib.suppress(ValueError):
        for whole in alternatives(root, root, _QUICK_STEPS):
            properties = whole.get("properties")
            if isinstance(properties, Mapping) and properties:
                if key in properties:
                    return True
                states_keys = True
    return not states_keys


def closed(schema: Schema) -> Schema:
    """Returns a schema that allows only the stated keys, unless `schema` asks for more.

    JSON Schema allows any other key by default, which would let a model invent arguments. But an
    object that is put together from several schemas, as by `allOf`, stays open: each of its parts
    states only some of the keys.
    """
    closing = _Closing(closes_definitions=True)
    result: Schema = closing.visit(schema, is_part=False)
    if closing.has_met_parts:  # Any definition may be such a part, through a reference.
        result = _Closing(closes_definitions=False).visit(schema, is_part=False)
    return result


class _Closing:
    """Makes one pass over a schema for `closed`."""

    def __init__(self, closes_definitions: bool) -> None:
        self.has_met_parts = False
        self._closes_definitions = closes_definitions

    def visit(self, node: Any, is_part: bool) -> Any:
        """Returns a closed copy of a schema, or of a list of them. A part itself stays open."""
        if isinstance(node, list):
            return [self.visit(each, is_part) for each in node]
        if not isinstance(node, Mapping):
            return node
        has_parts = _has_parts(node)
        self.has_met_parts |= has_parts
        stays_open = is_part or has_parts

        result = dict(node)
        for key in _BY_NAME:
            named = node.get(key)
            if isinstance(named, Mapping):
                are_parts = key in ("$defs", "definitions") and not self._closes_definitions
                result[key] = {name: self.visit(each, are_parts) for name, each in named.items()}
        for key in node.keys() & _NESTING:
            result[key] = self.visit(node[key], is_part=key in _JOINING and stays_open)

        stated = node.get("properties")
        if isinstance(stated, Mapping) and not stays_open and "additionalProperties" not in node:
            required = node.get("required")
            if isinstance(required, list):  # A key that is required but not stated must still fit.
                unstated = (key for key in required if isinstance(key, str) and key not in stated)
                result["properties"] |= {key: {} for key in unstated}
            result["additionalProperties"] = node.get("unevaluatedProperties", False)
        return result


def _has_parts(node: Schema) -> bool:
    """Tells whether an object's keys come from several schemas that apply together."""
    sources = [key for key in ("properties", *_JOINING) if key in node]
    all_of = node.get("allOf")
    if len(sources) > 1 or (isinstance(all_of, list) and len(all_of) > 1):
        return True
    return any(key in node for key in _CONDITIONAL)
