"""Checks sampling parameters against the limits that are declared with them.

No parameter's range is written here. Pydantic's validator is built from the type hints and markers
of `SamplingParams`, on first use, so that importing a client does not load pydantic.
"""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from numbers import Integral
from typing import Any

import numpy as np

from warmfleet.api import checks
from warmfleet.api.constraints import validate_constraint
from warmfleet.api.params import SamplingParams, StructuredOutputsParams
from warmfleet.core.errors import InvalidRequestError
from warmfleet.wire.markers import MAX_INT, FieldHint, MaxChars, MaxItems, Range, field_hints

_RANDOM_SEED = -1  # what vLLM and llama.cpp take for "none"
_DIGITS = re.compile(r"-?[0-9]{1,20}")  # a token id as a key in JSON
_PLAIN_TYPES = frozenset({bool, int, float, str, list, tuple, dict})
_DEFAULTS = {field.name: field.default for field in fields(SamplingParams)}


def validate(
    params: SamplingParams, vocab_size: int = MAX_INT, max_logprobs: int = MAX_INT
) -> SamplingParams:
    """Returns a checked copy of `params` in plain types, or raises `InvalidRequestError`.

    In the copy, a list is a tuple (or None if it is empty), the seed is unsigned, and a JSON schema
    is a string.
    """
    if not isinstance(params, SamplingParams):
        raise InvalidRequestError("sampling_params", "must be a SamplingParams.")
    given = {}
    for name, default in _DEFAULTS.items():
        value = getattr(params, name)
        if value is not default:
            given[name] = value
    valid = SamplingParams(**_validator(vocab_size, max_logprobs).check(given))

    if valid.seed is not None:
        valid.seed = None if valid.seed == _RANDOM_SEED else valid.seed % 2**64
    if valid.truncate_prompt_tokens == 0:
        raise InvalidRequestError("truncate_prompt_tokens", "must be positive, or -1.")
    if valid.stop and not valid.detokenize:
        raise InvalidRequestError("stop", "needs text, but detokenize is false.")
    return valid


def validate_integer(params: object, name: str) -> int | None:
    """Returns one integer of parameters that nothing has checked yet, or None if it is unset."""
    value = getattr(params, name, None)
    if value is None:
        return None
    checked: int = _validator(MAX_INT, MAX_INT).check({name: value})[name]
    return checked


class _Validator:
    """Checks values of `SamplingParams` for one vocabulary and one limit on log-probabilities."""

    def __init__(self, vocab_size: int, max_logprobs: int) -> None:
        from pydantic_core import SchemaValidator, ValidationError, core_schema

        self._vocab_size = vocab_size
        self._max_logprobs = max_logprobs
        self._hints = field_hints(SamplingParams)
        self._error_type = ValidationError
        self._clamps: dict[str, float] = {}  # the highest value of each field that is lowered to it

        schemas = {}
        for name, hint in self._hints.items():
            schema: core_schema.CoreSchema
            if hint.kind is bool:
                schema = core_schema.bool_schema(strict=True)
            elif hint.kind is int:
                low, high = self._bounds(hint)
                schema = core_schema.int_schema(strict=True, ge=int(low), le=int(high))
                if _required(hint, Range).clamps:
                    self._clamps[name] = high
            elif hint.kind is float:
                low, high = self._bounds(hint)
                schema = core_schema.float_schema(strict=True, ge=low, le=high)
            else:
                schema = core_schema.no_info_plain_validator_function(self._reader(name, hint))
            if hint.is_optional:
                schema = core_schema.nullable_schema(schema)
            schemas[name] = core_schema.typed_dict_field(schema, required=False)
        self._pydantic = SchemaValidator(core_schema.typed_dict_schema(schemas))

    def check(self, values: dict[str, Any]) -> dict[str, Any]:
        """Returns the values in plain types, or refuses the first that is wrong."""
        plain = {
            name: value if type(value) in _PLAIN_TYPES else self._plain(name, value)
            for name, value in values.items()
        }
        for name, high in self._clamps.items():
            if type(plain.get(name)) is int:
                plain[name] = min(plain[name], high)
        try:
            checked: dict[str, Any] = self._pydantic.validate_python(plain)
        except self._error_type as error:
            raise self._refusal(error.errors(include_url=False)[0]) from None
        return checked

    def _plain(self, name: str, value: Any) -> Any:
        """Converts what callers may pass for a number, and strict validation would refuse."""
        hint = self._hints[name]
        if value is None:
            # JSON bodies write null for a number that they leave unset.
            return None if hint.is_optional or hint.kind is bool else _DEFAULTS[name]
        if isinstance(value, np.generic):
            return value.item()
        return int(value) if isinstance(value, Integral) else value

    def _bounds(self, hint: FieldHint) -> tuple[float, float]:
        limits = _required(hint, Range)
        return limits.low, self._max_logprobs if limits.high == "max_logprobs" else limits.high

    def _reader(self, name: str, hint: FieldHint) -> Callable[[Any], Any]:
        """Returns the function that checks a field which is neither a number nor a flag."""
        if hint.kind is StructuredOutputsParams:
            return validate_constraint
        if hint.kind is str:
            return functools.partial(checks.text, name, max_chars=_required(hint, MaxChars).limit)
        if hint.kind in (Sequence[str], str | Sequence[str]):
            return functools.partial(
                _texts,
                name,
                max_items=_required(hint, MaxItems).limit,
                max_chars=_required(hint, MaxChars).limit,
                takes_one=hint.kind != Sequence[str],
            )
        if hint.kind == Sequence[int]:
            return functools.partial(self._token_ids, name, hint)
        assert hint.kind == Mapping[int, float], f"Nothing checks the type of {name}."
        return functools.partial(self._numbers_by_token, name, hint)

    def _token_ids(self, name: str, hint: FieldHint, value: object) -> tuple[int, ...] | None:
        size = _required(hint, MaxItems)
        token_ids = checks.token_ids(name, value, self._vocab_size, size.limit)
        if not len(token_ids) and not size.may_be_empty:
            raise InvalidRequestError(name, "must not be empty.")
        return tuple(token_ids.tolist()) or None

    def _numbers_by_token(self, name: str, hint: FieldHint, value: object) -> dict[int, float]:
        if not isinstance(value, Mapping):
            raise InvalidRequestError(name, "must map token ids to numbers.")
        limit = _required(hint, MaxItems).limit
        if len(value) > limit:
            raise InvalidRequestError(name, f"has {len(value)} entries; the limit is {limit}.")
        keys = [
            int(key) if isinstance(key, str) and _DIGITS.fullmatch(key) else key for key in value
        ]
        token_ids = checks.token_ids(name, keys, self._vocab_size).tolist()
        low, high = self._bounds(hint)
        numbers = [checks.number(name, number, low, high) for number in value.values()]
        return dict(zip(token_ids, numbers, strict=True))

    def _refusal(self, error: Mapping[str, Any]) -> InvalidRequestError:
        """Words one of pydantic's errors so that it names the field, and its type or its range."""
        cause = error.get("ctx", {}).get("error")
        if isinstance(cause, InvalidRequestError):
            return cause
        name = error["loc"][0]
        hint = self._hints[name]
        if hint.kind is bool:
            return InvalidRequestError(name, "must be true or false.")
        if hint.kind not in (int, float):
            return InvalidRequestError(name, f"is not valid ({error['msg']}).")
        if error["type"] == "int_type":
            return InvalidRequestError(name, "must be an integer.")
        # An integer that is too large for a float is a number all the same.
        if error["type"] == "float_type" and type(error["input"]) is not int:
            return InvalidRequestError(name, "must be a number.")
        low, high = self._bounds(hint)
        return InvalidRequestError(name, f"must be from {low} to {high}.")


_validator = functools.lru_cache(maxsize=16)(_Validator)


def _required(hint: FieldHint, kind: type[Any]) -> Any:
    marker = hint.marker(kind)
    assert marker is not None, f"A parameter of type {hint.kind} must declare its {kind.__name__}."
    return marker


def _texts(
    name: str, value: object, *, max_items: int, max_chars: int, takes_one: bool
) -> tuple[str, ...] | None:
    """Checks a list of strings. With `takes_one`, a single string counts as a list of one."""
    if takes_one and isinstance(value, str):
        value = [value]
    texts = checks.items(name, value, max_items)
    return tuple(checks.text(name, text, max_chars, empty=False) for text in texts) or None
