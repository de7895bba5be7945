"""Markers that a dataclass declares with a field, as in `Annotated[float, Range(0, 1)]`.

They are named tuples, which cost a client next to nothing to import. `api/validation.py` turns the
limits into a validator, and `wire/codec.py` reads the markers that say how a field travels.
"""

import functools
import operator
import types
import typing
from dataclasses import fields
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

_Marker = TypeVar("_Marker")

MAX_INT = 2**31 - 1  # the most that an int32 of the public proto holds


class Range(NamedTuple):
    """Bounds a number, or each value of a mapping, with both ends included.

    A `high` of "max_logprobs" stands for the operator's option of that name.
    """

    low: float
    high: float | Literal["max_logprobs"] = MAX_INT
    clamps: bool = False  # A larger integer is lowered to `high`, and not refused.


class MaxChars(NamedTuple):
    """Bounds the length of a string, or of each string in a list."""

    limit: int


class MaxItems(NamedTuple):
    """Bounds the number of entries in a list or a mapping."""

    limit: int
    may_be_empty: bool = True


class Packed(NamedTuple):
    """Says how to read an array back from its bytes, where its type does not say enough."""

    dtype: Any = None  # for an array of records
    shape: tuple[str, ...] = ()  # the names of the message's fields that hold the shape
    is_view: bool = False  # The array is a read-only view of the bytes, which saves a copy.


class NotSent:
    """Marks a field that is no part of the message. The receiver sees its default."""


class FieldHint(NamedTuple):
    """Holds a field's type hint, taken apart."""

    kind: Any  # the type, without its markers and without None
    is_optional: bool
    markers: tuple[object, ...]

    @staticmethod
    def of(hint: Any) -> "FieldHint":
        """Takes apart a hint such as `Annotated[int | None, Range(0, 9)]`."""
        markers: list[object] = []
        if typing.get_origin(hint) is Annotated:
            hint, *markers = typing.get_args(hint)
        is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
        choices = typing.get_args(hint) if is_union else (hint,)
        kinds = tuple(choice for choice in choices if choice is not types.NoneType)
        kind = functools.reduce(operator.or_, kinds)
        return FieldHint(kind, is_optional=len(kinds) < len(choices), markers=tuple(markers))

    def marker(self, kind: type[_Marker]) -> _Marker | None:
        """Returns the field's marker of that class, if it has one."""
        for marker in self.markers:
            if isinstance(marker, kind):
                return marker
        return None


def field_hints(kind: type) -> dict[str, FieldHint]:
    """Returns the hint of each field of a dataclass, by name."""
    hints = typing.get_type_hints(kind, include_extras=True)
    return {field.name: FieldHint.of(hints[field.name]) for field in fields(kind)}
