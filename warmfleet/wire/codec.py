"""Copies between a dataclass and a message whose fields have the same names."""

import functools
import typing
from collections.abc import Hashable, Mapping
from dataclasses import is_dataclass
from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import Message
from numpy.typing import NDArray

from warmfleet.core.arrays import Hashes

# Arrays as bytes, and flat dataclasses as the messages whose fields have their names.

_T = TypeVar("_T")
_Scalar = TypeVar("_Scalar", bound=np.generic)


def unpack(data: bytes, dtype: type[_Scalar]) -> NDArray[_Scalar]:
    """A writable copy: numba would compile a function again for a read-only array."""
    return np.frombuffer(data, dtype).copy()


def unpack_hashes(data: bytes) -> Hashes:
    return unpack(data, np.uint64).reshape(-1, 2)


def fields_of(value: Any, **converted: Any) -> dict[str, Any]:
    return {name: getattr(value, name) for name in value.__dataclass_fields__} | converted


def flat_from(kind: type[_T], message: Any, **converted: Any) -> _T:
    """Takes each field of `kind` from `converted`, or else from `message` as it is."""
    names = [name for name in kind.__dataclass_fields__ if name not in converted]  # type: ignore[attr-defined]
    return kind(**{name: getattr(message, name) for name in names}, **converted)


def optional(message: Any, name: str) -> Any:
    return getattr(message, name) if message.HasField(name) else None


# Copies between a dataclass and a message whose fields have the same names.

_M = TypeVar("_M", bound=Message)


def write_record(message: _M, record: object) -> _M:
    message.SetInParent()
    for field in message.DESCRIPTOR.fields:
        value = getattr(record, field.name)
        if value is None:
            continue
        if field.message_type is not None and field.is_repeated:
            for item in value:
                write_record(getattr(message, field.name).add(), item)
        elif field.message_type is not None:
            write_record(getattr(message, field.name), value)
        elif field.is_repeated:
            getattr(message, field.name).extend(value)
        else:
            setattr(message, field.name, value)
    return message


def read_record(kind: type[_T], message: Message) -> _T:
    values: dict[str, Any] = {}
    inner_records = _inner_records(typing.cast(Hashable, kind))
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        inner = inner_records.get(field.name)
        if field.is_repeated:
            value = tuple(read_record(inner, item) if inner else item for item in value)
        elif field.has_presence and not message.HasField(field.name):
            value = None
        elif inner:
            value = read_record(inner, value)
        values[field.name] = value
    return kind(**values)


@functools.cache
def _inner_records(kind: Any) -> Mapping[str, Any]:
    """The dataclass in each field whose type is one, or a tuple of them, or one or None."""
    return {
        name: part
        for name, hint in typing.get_type_hints(kind).items()
        for part in (hint, *typing.get_args(hint))
        if is_dataclass(part)
    }
