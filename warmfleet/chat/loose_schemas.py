"""Says what of a tool's schema a grammar can enforce, and takes the rest out.

A loosened schema allows every call that the original does, and some more.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from warmfleet.api.limits import MAX_REGEX_CHARS, MAX_SCHEMA_WIDTH
from warmfleet.chat.schemas import JSON_TYPES, resolve
from warmfleet.chat.tools import Schema

# The building blocks of `FORMAT_PATTERNS`.
_MONTH_AND_DAY = (
    "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
    "|(?:0[13578]|1[02])-31)"
)
_MULTIPLE_OF_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
_LEAP_YEAR = f"(?:[0-9]{{2}}{_MULTIPLE_OF_FOUR}|{_MULTIPLE_OF_FOUR}00)"
_DATE = f"(?:[0-9]{{4}}-{_MONTH_AND_DAY}|{_LEAP_YEAR}-02-29)"
_HOUR_AND_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5][0-9](?:\.[0-9]+)?(?:Z|[+-]{_HOUR_AND_MINUTE})"
_TIME_SPAN = "T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
_DATE_SPAN = "(?:[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)"
_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOSTNAME = rf"{_LABEL}(?:\.{_LABEL})*"
_MAILBOX_WORD = "[A-Za-z0-9!#$%&'*+=?^_`{|}~-]+"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9A-Fa-f]"
_URI_TEXT = f"(?:[A-Za-z0-9._~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"


def _ipv6() -> str:
    """Returns the pattern for eight groups, or for at most seven around one `::`."""
    group = f"{_HEX}{{1,4}}"

    def groups(fewest: int, most: int) -> str:
        return f"(?:{group}(?::{group}){{{fewest - 1},{most - 1}}})"

    options = [groups(8, 8), f"::{groups(1, 7)}?", f"{groups(7, 7)}::"]
    options += [f"{groups(count, count)}::{groups(1, 7 - count)}?" for count in range(1, 7)]
    return f"(?:{'|'.join(options)})"


# The formats that llguidance knows in JSON, as patterns for the strings that are not JSON.
FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(?:{_DATE_SPAN}(?:{_TIME_SPAN})?|{_TIME_SPAN}|[0-9]+W)",
    "email": rf"{_MAILBOX_WORD}(?:\.{_MAILBOX_WORD})*@{_HOSTNAME}",
    "hostname": _HOSTNAME,
    "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
    "ipv6": _ipv6(),
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*:{_URI_TEXT}(?:#{_URI_TEXT})?",
}

# The first two options step over escapes and character classes, so the group finds only syntax.
_LOOKAROUND = re.compile(r"\\[^bBk1-9]|\[(?:\\.|[^\]\\])*\]?|(\\.|\(\?<?[=!])")


def is_plain_pattern(pattern: str) -> bool:
    """Tells whether a pattern does without look-around, word boundaries and back-references."""
    return not any(match[1] for match in _LOOKAROUND.finditer(pattern))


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
    """Returns an object's schema with only its structure, and its limits if they are to stay."""
    once = _visit(schema, schema, keeps_limits)
    # A reference may point into a part that the first pass has dropped.
    return {**_visit(once, once, keeps_limits), "type": "object"}


def _visit(node: Any, root: Schema, keeps_limits: bool) -> Any:
    """Loosens one schema, and all the schemas inside it."""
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
    """Tells whether this is a well-formed keyword that gives a value's type, keys or choices."""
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
    """Tells whether this is an enforceable keyword that narrows the values of one type."""
    if key in _COUNTS:
        return type(value) is int and value >= 0
    if key in _BOUNDS:
        return type(value) in (int, float) and abs(value) <= _MAX_BOUND
    if key == "pattern":
        return isinstance(value, str) and len(value) <= MAX_REGEX_CHARS and is_plain_pattern(value)
    return key == "format" and isinstance(value, str) and value in FORMAT_PATTERNS
