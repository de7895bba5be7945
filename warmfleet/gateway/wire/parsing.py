"""Parses a message from a client, and refuses first one of too many fields.

Two bytes on the wire can become 64 in memory, and parsing holds the interpreter's lock.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet

from warmfleet.core.errors import InvalidRequestError
from warmfleet.frontend.limits import MAX_PROTOBUF_FIELDS

_M = TypeVar("_M", bound=Message)

_VARINT, _WITH_LENGTH = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type


def parse(kind: type[_M], data: bytes) -> _M:
    try:
        if len(data) > 2 * MAX_PROTOBUF_FIELDS:
            _check_count(kind.DESCRIPTOR, data)
        return kind.FromString(data)
    except (DecodeError, IndexError):
        problem = f"is not a {kind.DESCRIPTOR.name}, or has a string that is not valid UTF-8."
        raise InvalidRequestError("request", problem) from None


def refuse_unknown_fields(message: Message, path: str = "") -> None:
    """Raises `InvalidRequestError` for a field that this release's proto lacks, at any depth.

    protobuf would skip it, though a later release's client may mean it to narrow the call. Only
    the field's number is sent, so that is its name here.
    """
    if len(unknown := UnknownFieldSet(message)):
        problem = f"{message.DESCRIPTOR.name} has no such field in this release; nothing was done."
        raise InvalidRequestError(f"{path}field {unknown[0].field_number}", problem)
    for field, value in message.ListFields():
        if isinstance(value, Message):
            refuse_unknown_fields(value, f"{path}{field.name}.")
        elif field.message_type is not None:
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            for place, item in items:
                if isinstance(item, Message):
                    refuse_unknown_fields(item, f"{path}{field.name}[{place}].")


def _check_count(descriptor: Any, data: bytes) -> None:
    pending, count = [(descriptor, 0, len(data))], 0
    while pending:
        descriptor, at, end = pending.pop()
        while at < end:
            if (count := count + 1) > MAX_PROTOBUF_FIELDS:
                raise InvalidRequestError("request", f"has more than {count - 1} fields.")
            tag, at = _varint(data, at)
            if tag & 7 == _VARINT:
                _, at = _varint(data, at)
            elif tag & 7 == _WITH_LENGTH:
                size, start = _varint(data, at)
                at = start + size
                field = descriptor.fields_by_number.get(tag >> 3 & 2**29 - 1)
                if field is not None and field.message_type is not None:
                    pending.append((field.message_type, start, at))
            else:
                at += _FIXED_BYTES.get(tag & 7, 0)


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """The value, and where it ends."""
    value = 0
    for index in range(10):
        value |= (data[at + index] & 0x7F) << 7 * index
        if data[at + index] < 0x80:
            return value, at + index + 1
    raise DecodeError
