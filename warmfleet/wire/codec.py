"""Converts between a dataclass and the protobuf message whose fields have the same names.

    message = encode(pb.End, End(key=7, choice=0, reason=EndReason.STOP))
    end = decode(End, message)

A field's type hint says how it travels:

    number, string, enum    as itself
    X | None                as X, and None leaves it unset
    dataclass               as a message
    NumPy array             as its bytes (see `Packed`); uint64 comes back as hashes, [blocks, 2]
    tuple[X, ...]           as a repeated field; each inner tuple in a message that has one field
    mapping, or its items   as a map

A number for which the message has no field travels by name in the message's
`map<string, double> numbers`, if there is one. Any other field that the message lacks is an error.

Steps, reports and placements pass through here, so hints are not interpreted for each value. The
first use of a pair of types writes two plain functions for it, as `dataclasses` writes an
`__init__`. For the example, they are:

    def write(message, value):
        message.key = value.key
        message.choice = value.choice
        message.reason = value.reason

    def read(message):
        return End(message.key, message.choice, EndReason(message.reason))
"""

import dataclasses
import enum
import functools
import typing
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import Message
from numpy.typing import NDArray

from warmfleet.core.arrays import Hashes
from warmfleet.wire.markers import FieldHint, NotSent, Packed, field_hints

_Value = TypeVar("_Value")
_Message = TypeVar("_Message", bound=Message)
_Scalar = TypeVar("_Scalar", bound=np.generic)

_NUMBERS = "numbers"


def encode(message_type: type[_Message], value: Any) -> _Message:
    """Returns a new message that holds the fields of a dataclass."""
    message = message_type()
    _codec_for(value.__class__, message.DESCRIPTOR).write(message, value)
    return message


def encode_into(message: Message, value: Any) -> None:
    """Writes a dataclass into an empty message that is part of another, which saves a copy."""
    message.SetInParent()
    _codec_for(value.__class__, message.DESCRIPTOR).write(message, value)


def decode(kind: type[_Value], message: Message) -> _Value:
    """Returns the dataclass that a message holds."""
    value: _Value = _codec_for(kind, message.DESCRIPTOR).read(message)  # type: ignore[arg-type]
    return value


def unpack(data: bytes, dtype: type[_Scalar]) -> NDArray[_Scalar]:
    """Returns the bytes as a writable array. For a read-only one, numba would compile again."""
    return np.frombuffer(data, dtype).copy()


def unpack_hashes(data: bytes) -> Hashes:
    """Returns the bytes as block hashes, [blocks, 2]."""
    return unpack(data, np.uint64).reshape(-1, 2)


def optional(message: Any, name: str) -> Any:
    """Returns a field of a message, or None if it is unset."""
    return getattr(message, name) if message.HasField(name) else None


@dataclasses.dataclass(frozen=True, slots=True)
class _Codec:
    """Holds the two functions for one dataclass and one type of message."""

    write: Callable[[Any, Any], None]
    read: Callable[[Any], Any]


@dataclasses.dataclass(frozen=True, slots=True)
class _FieldCode:
    """Holds the source that carries one field in each direction."""

    write: str  # a statement that copies it from `value` to `message`
    read: str  # an expression that gives it from `message`


@functools.cache
def _codec_for(kind: type, descriptor: Descriptor) -> _Codec:
    return _CodecWriter(kind, descriptor).build()


class _CodecWriter:
    """Writes and compiles the source of a `_Codec`."""

    def __init__(self, kind: type, descriptor: Descriptor) -> None:
        self._kind = kind
        self._descriptor = descriptor
        self._globals: dict[str, Any] = {"frombuffer": np.frombuffer}

    def build(self) -> _Codec:
        hints = field_hints(self._kind)
        statements: list[str] = []
        arguments: list[str] = []
        needs_keywords = False
        # `__init__` takes its keyword-only fields last.
        for field in sorted(dataclasses.fields(self._kind), key=lambda each: bool(each.kw_only)):
            hint = hints[field.name]
            if hint.marker(NotSent):
                needs_keywords = True
                continue
            code = self._field(field, hint)
            statements.append(code.write)
            # Python is slow to match many keywords, so the dataclass's own order is used.
            if needs_keywords or field.kw_only:
                arguments.append(f"{field.name}={code.read}")
            else:
                arguments.append(code.read)

        # A message may have fields that the dataclass computes, such as an array's shape.
        for name in self._descriptor.fields_by_name:
            if isinstance(getattr(self._kind, name, None), property):
                statements.append(f"message.{name} = value.{name}")

        source = "def write(message, value):\n"
        source += "".join(f"    {line}\n" for each in statements for line in each.splitlines())
        source += "def read(message):\n"
        if _NUMBERS in self._descriptor.fields_by_name:
            source += f"    numbers = dict(message.{_NUMBERS})\n"
        source += f"    return {self._name_of(self._kind)}({', '.join(arguments)})\n"
        exec(compile(source, f"<codec of {self._kind.__name__}>", "exec"), self._globals)
        return _Codec(write=self._globals["write"], read=self._globals["read"])

    def _name_of(self, thing: object) -> str:
        """Returns a name by which the source can refer to an object."""
        name = f"_{len(self._globals)}"
        self._globals[name] = thing
        return name

    def _field(self, field: dataclasses.Field[Any], hint: FieldHint) -> _FieldCode:
        name = field.name
        target = self._descriptor.fields_by_name.get(name)
        if target is None:
            return self._named_number(field, hint)
        if target.is_repeated:
            return self._collection(name, hint.kind, target)

        if np.ndarray in (hint.kind, typing.get_origin(hint.kind)):
            code = self._array(name, hint)
        else:
            code = self._single(f"message.{name}", f"value.{name}", hint.kind, target)
        if not hint.is_optional:
            return code
        statements = code.write.splitlines()
        if target.message_type is not None:
            # Without this, a message to which nothing is written would come back as None.
            statements.insert(0, f"message.{name}.SetInParent()")
        return _FieldCode(
            write=f"if value.{name} is not None: {'; '.join(statements)}",
            read=f"({code.read} if message.HasField({name!r}) else None)",
        )

    def _single(self, place: str, value: str, kind: Any, target: FieldDescriptor) -> _FieldCode:
        """Returns the code for one scalar or dataclass, which is at `place` in the message."""
        if target.message_type is None:
            is_enum = isinstance(kind, enum.EnumMeta)
            read = f"{self._name_of(kind)}({place})" if is_enum else place
            return _FieldCode(write=f"{place} = {value}", read=read)
        if typing.get_origin(kind) is tuple:
            # Protobuf has no list of lists, so the inner list is a message's only field.
            [only] = target.message_type.fields
            inner = f"{place}.{only.name}"
            return _FieldCode(write=f"{inner}.extend({value})", read=f"tuple({inner}[:])")
        codec = _codec_for(kind, target.message_type)
        return _FieldCode(
            write=f"{self._name_of(codec.write)}({place}, {value})",
            read=f"{self._name_of(codec.read)}({place})",
        )

    def _collection(self, name: str, kind: Any, target: FieldDescriptor) -> _FieldCode:
        """Returns the code for a repeated field or a map."""
        place = f"message.{name}"
        entry = target.message_type
        if entry is None:
            # A slice converts all the items in one call, where iterating takes one for each.
            write = f"if value.{name}: {place}.extend(value.{name})"
            return _FieldCode(write=write, read=f"tuple({place}[:])")
        if not entry.GetOptions().map_entry:
            item_kind = typing.get_args(kind)[0]
            write = self._single(f"{place}.add()", "item", item_kind, target).write
            read = self._single("item", "", item_kind, target).read
            return _FieldCode(
                write=f"for item in value.{name}: {write}",
                read=f"tuple([{read} for item in {place}[:]])",
            )
        if typing.get_origin(kind) is tuple:
            # A map has no order, so its items are sorted to come back the same every time.
            write = f"if value.{name}: {place}.update(dict(value.{name}))"
            return _FieldCode(write=write, read=f"tuple(sorted({place}.items()))")
        item_kind = typing.get_args(kind)[1]
        item = self._single(f"{place}[key]", "item", item_kind, entry.fields_by_name["value"])
        return _FieldCode(
            write=f"for key, item in value.{name}.items(): {item.write}",
            read=f"{{key: {item.read} for key in {place}}}",
        )

    def _array(self, name: str, hint: FieldHint) -> _FieldCode:
        packed = hint.marker(Packed) or Packed()
        dtype = packed.dtype
        if dtype is None:
            # `NDArray[np.int32]` is `np.ndarray[shape, np.dtype[np.int32]]`.
            [dtype] = typing.get_args(typing.get_args(hint.kind)[-1])
        # Copying the bytes is faster than copying an array of records.
        data = f"message.{name}" if packed.is_view else f"bytearray(message.{name})"
        read = f"frombuffer({data}, {self._name_of(np.dtype(dtype))})"
        if packed.shape:
            read += f".reshape({', '.join(f'message.{size}' for size in packed.shape)})"
        elif dtype is np.uint64:
            read += ".reshape(-1, 2)"
        return _FieldCode(write=f"message.{name} = value.{name}.tobytes()", read=read)

    def _named_number(self, field: dataclasses.Field[Any], hint: FieldHint) -> _FieldCode:
        """Returns the code for a number that travels by name, unless it has its default."""
        name = field.name
        has_map = _NUMBERS in self._descriptor.fields_by_name
        if not has_map or hint.kind not in (bool, int, float):
            raise TypeError(f"{self._descriptor.full_name} needs a field {name!r}.")
        assert field.default is None or not hint.is_optional, "Only a default can be None."
        default = self._name_of(field.default)
        number = f"{hint.kind.__name__}(numbers[{name!r}])"
        return _FieldCode(
            write=f"if value.{name} != {default}: message.{_NUMBERS}[{name!r}] = value.{name}",
            read=f"({number} if {name!r} in numbers else {default})",
        )
