"""Copies between a dataclass and a message whose fields have the same names."""

import functools
import typing
from collections.abc import Hashable, Mapping
from dataclasses import is_dataclass
from typing import Any, TypeVar

from google.protobuf.message import Message

_T = TypeVar("_T")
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
