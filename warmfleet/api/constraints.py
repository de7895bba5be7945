"""Checks a constraint's size and shape, before llguidance sees it.

llguidance recurses without a bound, so a long chain of `$ref`s would end the process, and its time
grows faster than a schema's width or a pattern's length.
"""

from collections.abc import Collection, Mapping
from typing import Any

from warmfleet.api import checks, limits
from warmfleet.api.checks import JsonReader
from warmfleet.api.params import StructuredOutputsParams
from warmfleet.core.errors import InvalidRequestError

FIELD = "structured_outputs"


def validate_constraint(value: object) -> StructuredOutputsParams:
    """Returns a checked copy that has one field set. A JSON schema becomes a string."""
    if not isinstance(value, StructuredOutputsParams):
        raise InvalidRequestError(FIELD, "must be a StructuredOutputsParams.")
    any_object = value.json_object is not None and checks.flag(FIELD, value.json_object)
    others = (value.json, value.regex, value.choice, value.grammar)
    are_set = [any_object, *(part is not None for part in others)]
    if are_set.count(True) != 1:
        problem = "needs exactly one of json, json_object, regex, choice, grammar."
        raise InvalidRequestError(FIELD, problem)
    if any_object:
        return StructuredOutputsParams(json='{"type":"object"}')
    if value.json is not None:
        return StructuredOutputsParams(json=check_schema(f"{FIELD}.json", value.json))
    if value.regex is not None:
        regex = checks.text(f"{FIELD}.regex", value.regex, limits.MAX_REGEX_CHARS, empty=False)
        return StructuredOutputsParams(regex=regex)
    if value.grammar is not None:
        limit = limits.MAX_CONSTRAINT_CHARS
        grammar = checks.text(f"{FIELD}.grammar", value.grammar, limit, empty=False)
        return StructuredOutputsParams(grammar=grammar)
    return StructuredOutputsParams(choice=_check_choices(f"{FIELD}.choice", value.choice))


def _check_choices(field: str, value: object) -> list[str]:
    choices = list(checks.items(field, value, limits.MAX_SCHEMA_VALUES))
    _check_size(field, choices)
    if not choices:
        raise InvalidRequestError(field, "must not be empty.")
    return [checks.text(field, choice, empty=False) for choice in choices]


def _check_size(field: str, value: object) -> None:
    limit = limits.MAX_CONSTRAINT_CHARS
    if checks.json_size(field, value, limit) > limit:
        raise InvalidRequestError(field, f"has more than {limit} characters, which is the limit.")


def check_schema(field: str, schema: Any) -> str:
    """Checks a JSON schema, given as an object or as text, and returns it as text."""
    if isinstance(schema, str):
        schema = JsonReader().read(field, checks.text(field, schema, limits.MAX_CONSTRAINT_CHARS))
    if not isinstance(schema, Mapping):
        raise InvalidRequestError(field, "must be a JSON object.")
    _check_size(field, schema)
    _check_shape(field, schema)
    return checks.text(field, checks.dump_json(field, schema), limits.MAX_CONSTRAINT_CHARS)


def _check_shape(field: str, schema: Mapping[str, Any]) -> None:
    """Bounds a schema's width, its numbers of values and properties, and its references."""
    # A path through the schema follows each reference at most once, so their depths bound its own.
    reference_depths: dict[tuple[int, str], int] = {}
    # Each entry is a node, its depth, and the number of the nearest node above that has an id.
    pending: list[tuple[object, int, int]] = [(schema, 1, 0)]
    num_values = 0
    num_properties = 0
    while pending:
        node, depth, scope = pending.pop()
        num_values += 1
        if isinstance(node, Mapping):
            if any(isinstance(node.get(key), str) for key in ("$id", "id")):
                scope = num_values  # Below here, the same reference means something else.
            reference = node.get("$ref")
            if isinstance(reference, str):
                key = (scope, reference)
                reference_depths[key] = max(depth, reference_depths.get(key, 0))
            _check_patterns(field, node)
            num_properties += max(len(_listed(node, key)) for key in ("properties", "required"))
            node = list(node.values())
        if isinstance(node, list | tuple):
            if len(node) > limits.MAX_SCHEMA_WIDTH:
                problem = f"has an object or list of more than {limits.MAX_SCHEMA_WIDTH} entries."
                raise InvalidRequestError(field, problem)
            pending.extend((child, depth + 1, scope) for child in node)
        if num_values > limits.MAX_SCHEMA_VALUES:
            raise InvalidRequestError(field, f"has more than {limits.MAX_SCHEMA_VALUES} values.")
    if num_properties > limits.MAX_SCHEMA_PROPERTIES:
        raise InvalidRequestError(
            field, f"has more than {limits.MAX_SCHEMA_PROPERTIES} properties."
        )
    if sum(reference_depths.values()) > limits.MAX_REFERENCE_DEPTH:
        problem = f"the depths of its $refs add up to more than {limits.MAX_REFERENCE_DEPTH}."
        raise InvalidRequestError(field, problem)


def _listed(node: Mapping[str, Any], key: str) -> Collection[object]:
    """Returns the entries of a node's list or object, or none if it is something else."""
    value = node.get(key)
    return value if isinstance(value, Mapping | list | tuple) else ()


def _check_patterns(field: str, node: Mapping[str, Any]) -> None:
    property_patterns = _listed(node, "patternProperties")
    if len(property_patterns) > limits.MAX_PATTERN_PROPERTIES:
        problem = f"has more than {limits.MAX_PATTERN_PROPERTIES} patternProperties in an object."
        raise InvalidRequestError(field, problem)
    patterns = [node.get("pattern"), *property_patterns]
    if sum(len(each) for each in patterns if isinstance(each, str)) > limits.MAX_REGEX_CHARS:
        problem = f"has a pattern of more than {limits.MAX_REGEX_CHARS} characters."
        raise InvalidRequestError(field, problem)
