"""Answers the questions about a JSON schema that reading and enforcing a call raise."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from warmfleet.api.limits import MAX_SCHEMA_WIDTH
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


def alternatives(schema: object, root: Schema, max_steps: int = _MAX_STEPS) -> Iterator[Schema]:
    """Yields schemas with no reference or union at their top, and with at most one type.

    Raises `ValueError` for one that cannot be taken apart so.
    """
    pending: list[tuple[object, Schema]] = [(schema, {})]
    for _ in range(max_steps):
        if not pending:
            return
        node, outer = pending.pop()
        if node is False:
            continue
        if not isinstance(node, Mapping) or len(node) > _MAX_KEYWORDS:
            node = {}
        merged = _merged(outer, node)
        key = next((key for key in _JOINING if key in merged), None)
        if key is None and not isinstance(merged.get("type"), list):
            yield merged
            continue
        value = merged.pop(key or "type")
        if key == "$ref":
            pending.append((resolve(value, root), merged))
        elif not isinstance(value, list) or len(value) > max_steps:
            raise ValueError(f"{key or 'type'} must be a list of at most {max_steps} entries")
        elif key == "allOf":
            rest = {"allOf": value[1:]} if value[1:] else {}
            pending.append((value[0] if value else {}, merged | rest))
        else:
            pending += [(each if key else {"type": each}, merged) for each in reversed(value)]
    raise ValueError("a schema has too many alternatives, or refers to itself")


def _merged(outer: Schema, inner: Schema) -> dict[str, Any]:
    merged = {**outer, **inner}
    for key, kind in (("properties", dict), ("required", list), ("allOf", list)):
        first, second = outer.get(key), inner.get(key)
        if isinstance(first, dict | list) and type(first) is type(second) is kind:
            if len(first) + len(inner[key]) > MAX_SCHEMA_WIDTH:
                raise ValueError(f"a schema joins more than {MAX_SCHEMA_WIDTH} {key}")
            merged[key] = outer[key] | inner[key] if kind is dict else outer[key] + inner[key]
    return merged


def resolve(reference: object, root: Schema) -> object:
    """Returns the part of `root` that a `$ref` points to. Raises `ValueError` if there is none."""
    if not isinstance(reference, str) or len(reference) > _MAX_REFERENCE_CHARS:
        raise ValueError(
            f"a reference must be a string of at most {_MAX_REFERENCE_CHARS} characters"
        )
    node: Any = root
    start, *path = reference.split("/")
    for step in path:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(node, list):
            node = node[int(key)] if key.isdecimal() and int(key) < len(node) else None
        else:
            node = node.get(key) if isinstance(node, Mapping) else None
    if start != "#" or node is None:
        raise ValueError(f"the reference {reference[:100]!r} leads nowhere")
    return node


def constants(schema: Schema) -> list[Any] | None:
    """Returns all the values that one of `alternatives` allows, if it lists them."""
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else None


def types_of(key: str, root: Schema) -> set[str]:
    """Returns the types that the argument `key` may have, or none if its schema does not say."""
    found: set[str] = set()
    with contextlib.suppress(ValueError):
        for whole in alternatives(root, root, _QUICK_STEPS):
            if isinstance(listed := whole.get("properties"), Mapping) and key in listed:
                for each in alternatives(listed[key], root, _QUICK_STEPS):
                    if isinstance(kind := each.get("type"), str):
                        found.add(kind)
                    elif values := constants(each):
                        found.update(JSON_TYPES.get(type(v), "") for v in values[:_QUICK_STEPS])
                    else:
                        return set()
                return found
    return set()


def embedded(schema: Schema, name: str) -> Schema:
    """Gives a schema an id of its own, so that its `#/...` references hold inside another."""
    return {"$id": f"urn:warmfleet:{name}"} | {k: v for k, v in schema.items() if k != "$schema"}


def allows_key(key: str, root: Schema) -> bool:
    """Whether `key` is an argument that the schema states. One that states none allows any."""
    states_keys = False
    with contextlib.suppress(ValueError):
        for whole in alternatives(root, root, _QUICK_STEPS):
            if isinstance(listed := whole.get("properties"), Mapping) and listed:
                if key in listed:
                    return True
                states_keys = True
    return not states_keys


def closed(schema: Schema) -> Schema:
    """Returns a schema that allows only the stated keys, unless `schema` asks for more."""
    # Each part of a schema that is put together from several states only some of the keys.
    is_assembled = False

    def visit(node: Any, is_part: bool, closes_definitions: bool) -> Any:
        nonlocal is_assembled
        if isinstance(node, list):
            return [visit(each, is_part, closes_definitions) for each in node]
        if not isinstance(node, Mapping):
            return node
        result, stated = dict(node), node.get("properties")
        num_parts = sum(key in node for key in ("properties", *_JOINING))
        has_parts = num_parts > 1 or (isinstance(node.get("allOf"), list) and node["allOf"][1:])
        has_parts = has_parts or any(key in node for key in _CONDITIONAL)
        is_assembled |= bool(has_parts)
        for key in _BY_NAME:
            if isinstance(named := node.get(key), Mapping):
                keeps = key in ("$defs", "definitions") and not closes_definitions
                result[key] = {k: visit(v, keeps, closes_definitions) for k, v in named.items()}
        for key in node.keys() & _NESTING:
            is_own = key in _JOINING and bool(is_part or has_parts)
            result[key] = visit(node[key], is_own, closes_definitions)
        if isinstance(stated, Mapping) and not (is_part or has_parts):
            if isinstance(required := node.get("required"), list):
                unstated = (key for key in required if isinstance(key, str) and key not in stated)
                if "additionalProperties" not in node:
                    result["properties"] |= {key: {} for key in unstated}
            result.setdefault("additionalProperties", node.get("unevaluatedProperties", False))
        return result

    result: Schema = visit(schema, False, True)
    return visit(schema, False, False) if is_assembled else result
