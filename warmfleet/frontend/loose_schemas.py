"""Takes out of a tool's schema what a grammar cannot enforce.

A loosened schema allows every call that the original does, and some more.
"""

from collections.abc import Callable, Mapping
from typing import Any

from warmfleet.frontend.limits import MAX_REGEX_CHARS, MAX_SCHEMA_WIDTH
from warmfleet.frontend.schemas import JSON_TYPES, resolve
from warmfleet.frontend.string_formats import FORMAT_PATTERNS, is_plain_pattern
from warmfleet.frontend.tools import Schema

ANY_ARGUMENTS: Schema = {"type": "object"}

_MAX_BOUND = 2**63  # Libraries write the largest float to mean "no bound".
_SCHEMAS_BY_NAME = ("properties", "$defs", "definitions")
_SCHEMA_LISTS = ("prefixItems", "allOf", "anyOf")
_SINGLE_SCHEMAS = ("items", "additionalProperties")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
# Each of these can allow keys that `properties` does not list.
_ADDS_KEYS = ("then", "else", "dependentSchemas", "dependencies")


def without_unenforceable(schema: Schema) -> Schema:
    """Drops the keywords and values that llguidance is known to refuse, and all annotations."""
    return _loosened(schema, keeps_limits=True)


def structure_only(schema: Schema) -> Schema:
    """Keeps only keys, types and lists of values: no pattern, format, length or bound."""
    return _loosened(schema, keeps_limits=False)


# In the order in which they are tried. Only a trial shows that a pattern is too slow to compile,
# say, or that bounds allow no value.
LOOSENINGS: tuple[Callable[[Schema], Schema], ...] = (
    without_unenforceable,
    structure_only,
    lambda schema: ANY_ARGUMENTS,
)


def _loosened(schema: Schema, keeps_limits: bool) -> Schema:
    once = _visit(schema, schema, keeps_limits)
    # A reference may point into a part that the first pass has dropped.
    return {**_visit(once, once, keeps_limits), "type": "object"}


def _visit(node: Any, root: Schema, keeps_limits: bool) -> Any:
    if not isinstance(node, Mapping):
        return node if isinstance(node, bool) else {}
    result: dict[str, Any] = {}
    for key, value in _in_plainer_keywords(node).items():
        if key in _SCHEMAS_BY_NAME and isinstance(value, Mapping):
            result[key] = {name: _visit(each, root, keeps_limits) for name, each in value.items()}
        elif key in _SCHEMA_LISTS and isinstance(value, list) and value:
            result[key] = [_visit(each, root, keeps_limits) for each in value]
        elif key in _SINGLE_SCHEMAS:
            result[key] = _visit(value, root, keeps_limits)
        elif _is_structure(key, value, root) or (keeps_limits and _is_limit(key, value)):
            result[key] = value
    return result


def _in_plainer_keywords(node: Schema) -> Schema:
    """Restates the keywords whose meaning can be kept in part."""
    plain = dict(node)
    if "oneOf" in plain:
        plain.setdefault("anyOf", plain["oneOf"])
    if isinstance(plain.get("items"), list):  # a tuple, as drafts before 2020 write it
        plain["prefixItems"] = plain["items"]
        plain["items"] = plain.get("additionalItems", True)
    if "patternProperties" in plain:
        plain["additionalProperties"] = True
    allows_others = plain.get("unevaluatedProperties", False) is not False
    if allows_others or any(key in plain for key in _ADDS_KEYS):
        plain.setdefault("additionalProperties", True)
    return plain


def _is_structure(key: str, value: Any, root: Schema) -> bool:
    """Whether this is a well-formed keyword that gives a value's type, keys or choices."""
    match key:
        case "type":
            names = value if isinstance(value, list) else [value]
            return bool(names) and all(name in JSON_TYPES.values() for name in names)
        case "required":
            return isinstance(value, list) and all(isinstance(name, str) for name in value)
        case "enum":
            return isinstance(value, list) and 0 < len(value) <= MAX_SCHEMA_WIDTH
        case "$ref":
            try:
                resolve(value, root)
            except ValueError:
                return False
            return True
    return key == "const"


def _is_limit(key: str, value: Any) -> bool:
    """Whether this is an enforceable keyword that narrows the values of one type."""
    if key in _COUNTS:
        return type(value) is int and value >= 0
    if key in _BOUNDS:
        return type(value) in (int, float) and abs(value) <= _MAX_BOUND
    if key == "pattern":
        return isinstance(value, str) and len(value) <= MAX_REGEX_CHARS and is_plain_pattern(value)
    return key == "format" and isinstance(value, str) and value in FORMAT_PATTERNS
