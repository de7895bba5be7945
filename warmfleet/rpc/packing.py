"""Arrays as bytes, and flat dataclasses as the messages whose fields have their names."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from warmfleet.core.arrays import Hashes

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
