"""Turns the arguments and outcomes of the ranks' commands into bytes, and back.

A message is the bytes of its arrays, then a JSON outline, then the outline's length in 4 bytes. The
arrays are not copied again when it is read, which keeps a step's plan cheap. In the outline, None,
numbers and strings stand for themselves, and anything else is a list that begins with its kind:

    (7, np.zeros(3, np.int32))  ->  ["tuple", 7, ["array", "<i4", [3], 0]]

Unlike a pickle, a message can name no function to call: only warmfleet's own dataclasses, named
tuples and errors, of modules that the reader has already imported.
"""

import dataclasses
import functools
import json
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from warmfleet.core.errors import WarmfleetError

_ALIGNMENT = 8  # of each array in the message, so that kernels can read it in place
_TRAILER_BYTES = 4
_COLLECTIONS: dict[str, Callable[[Any], Any]] = {
    "list": list,
    "tuple": tuple,
    "frozenset": frozenset,
    "dict": dict,
}


def encode_message(value: Any) -> bytes:
    """Returns the bytes from which `decode_message` makes an equal value."""
    data = bytearray()
    text = json.dumps(_outline(value, data)).encode()
    return b"".join([data, text, len(text).to_bytes(_TRAILER_BYTES, "little")])


def decode_message(message: bytearray) -> Any:
    """Returns the value that was encoded. Its arrays are writable views of `message`."""
    length = int.from_bytes(message[-_TRAILER_BYTES:], "little")
    outline = json.loads(message[-_TRAILER_BYTES - length : -_TRAILER_BYTES])
    return _build(outline, message)


def _outline(value: Any, data: bytearray) -> Any:
    """Returns the value's outline, and appends the bytes of its arrays to `data`."""
    if isinstance(value, np.ndarray):
        return ["array", value.dtype.str, value.shape, _append(data, value.tobytes())]
    if value is None or isinstance(value, (int, float, str)):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, bytes):
        return ["bytes", len(value), _append(data, value)]
    kind: type = type(value)
    if kind.__name__ in _COLLECTIONS:
        items = value.items() if kind is dict else value
        return [kind.__name__, *(_outline(item, data) for item in items)]
    if isinstance(value, WarmfleetError):
        return ["error", kind.__module__, kind.__name__, _outline(value.args, data)]
    fields = [_outline(getattr(value, name), data) for name in _field_names(kind)]
    return ["record", kind.__module__, kind.__name__, fields]


def _append(data: bytearray, content: bytes) -> int:
    """Appends `content` and pads it. Returns where it begins."""
    offset = len(data)
    data += content
    data += bytes(-len(content) % _ALIGNMENT)
    return offset


def _build(outline: Any, message: bytearray) -> Any:
    """Returns the value that `outline` describes."""
    if not isinstance(outline, list):
        return outline
    kind = outline[0]
    if kind == "array":
        _, dtype, shape, offset = outline
        return np.frombuffer(message, dtype, math.prod(shape), offset).reshape(shape)
    if kind == "bytes":
        _, length, offset = outline
        return bytes(memoryview(message)[offset : offset + length])
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](_build(item, message) for item in outline[1:])
    _, module, name, content = outline
    own_class = _find_class(module, name)
    if kind == "error" and issubclass(own_class, WarmfleetError):
        return own_class(*_build(content, message))
    fields = zip(_field_names(own_class), content, strict=True)
    return own_class(**{field: _build(item, message) for field, item in fields})


@functools.cache
def _find_class(module: str, name: str) -> type:
    """Returns a class that warmfleet defines, or raises `TypeError`. It imports nothing."""
    found = getattr(sys.modules.get(module), name, None)
    if not isinstance(found, type) or not found.__module__.startswith("warmfleet."):
        raise TypeError(f"{module}.{name} cannot be sent between ranks.")
    return found


@functools.cache
def _field_names(kind: type) -> tuple[str, ...]:
    """Returns the fields from which a dataclass or a named tuple is made, or raises `TypeError`."""
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind) if field.init)
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return tuple(kind._fields)
    raise TypeError(f"{kind.__module__}.{kind.__name__} cannot be sent between ranks.")
