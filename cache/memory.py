"""Unchecked access to a buffer of 64-bit words, for compiled loops."""

from collections.abc import Callable
from typing import Annotated, Any, ParamSpec, TypeAlias, TypeVar

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from warmfleet.core.arrays import BlockIds, Hashes, Longs
from warmfleet.core.jit import compiled

_P = ParamSpec("_P")
_R = TypeVar("_R")

BlockIdsOut: TypeAlias = Annotated[BlockIds, "written"]
HashesOut: TypeAlias = Annotated[Hashes, "written"]

_BYTE = ir.IntType(8)
_INT = ir.IntType(32)

_TYPES: dict[Any, Any] = {
    None: types.void,
    bool: types.boolean,
    int: types.int64,
    float: types.float64,
    tuple[int, int]: numba.types.UniTuple(types.int64, 2),
    Longs: types.int64[::1],
    BlockIds: types.Array(types.int32, 1, "A", readonly=True),
    Hashes: types.Array(types.uint64, 2, "A", readonly=True),
    BlockIdsOut: types.int32[:],
    HashesOut: types.uint64[:, :],
}


def _compile(function: Callable[_P, _R], **options: Any) -> Callable[_P, _R]:
    """Compiles a function at once, for the types that it is annotated with."""
    *arguments, result = (_TYPES[kind] for kind in function.__annotations__.values())
    # These loops allocate nothing, so they can do without numba's reference counts.
    options |= {"_nrt": False, "no_cfunc_wrapper": True, "error_model": "numpy"}
    return compiled(signature_or_function=[result(*arguments)], **options)(function)


def operation(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Compiles a function that Python calls. It takes arrays of any strides, or read-only."""
    return _compile(function)


def leaf(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Compiles a part of an operation. Python must not call it: it has no wrapper."""
    return _compile(function, no_cpython_wrapper=True, forceinline=True)


def aligned_zeros(num_words: int) -> Longs:
    """Returns zeros that start on a cache line."""
    words = np.zeros(num_words + 7, np.int64)
    start = -words.ctypes.data % 64 // 8
    return words[start : start + num_words]


def _address(context: Any, builder: Any, signature: Any, args: Any, size: int, at: int = 0) -> Any:
    """Emits the address `at + size * args[1]` bytes into the array `args[0]`."""
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    index = context.cast(builder, args[1], signature.args[1], types.int64)
    offset = builder.add(builder.mul(index, index.type(size)), index.type(at))
    return builder.gep(builder.bitcast(data, _BYTE.as_pointer()), [offset])


def record_reader(dtype: np.dtype[Any], start_bytes: int) -> Any:
    """Returns `read(buffer, i)`, which gives the i-th record from `start_bytes` as an assignable
    view.
    """
    record = numba.from_dtype(dtype)

    def read(typing_context: Any, buffer: Any, index: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            address = _address(context, builder, signature, args, dtype.itemsize, start_bytes)
            return builder.bitcast(address, context.get_value_type(record))

        return record(buffer, index), generate

    return intrinsic(read)


def _prefetch(typing_context: Any, buffer: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _address(context, builder, signature, args, 8)
        kind = ir.FunctionType(ir.VoidType(), [address.type, _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, _INT(0), _INT(3), _INT(1)])  # read, keep, data

    return types.void(buffer, word), generate


def first_record_reader(dtype: np.dtype[Any]) -> Any:
    """Returns `read(buffer)`, which gives the record at the buffer's start."""
    record = numba.from_dtype(dtype)

    def read(typing_context: Any, buffer: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            data = context.make_array(buffer)(context, builder, args[0]).data
            return builder.bitcast(data, context.get_value_type(record))

        return record(buffer), generate

    return intrinsic(read)


def _leading_zeros(typing_context: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctlz(args[0], cgutils.false_bit)

    return types.int64(types.int64), generate


leading_zeros: Any = intrinsic(_leading_zeros)
prefetch: Any = intrinsic(_prefetch)
word_at = record_reader(np.dtype([("value", "i8")], align=True), 0)
byte_at = record_reader(np.dtype([("value", "u1")], align=True), 0)
