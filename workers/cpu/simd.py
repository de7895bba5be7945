"""Vectors of `LANES` floats for compiled code, written in LLVM's portable instructions.

The kernels have two kinds of function. Those that numba compiles look like plain Python over these
vectors. Those that take a `builder` run only during compilation, and emit LLVM's instructions: a
Python loop in one of them is unrolled. `instruction` makes the second kind callable from the first.

Kernels see memory as bare pointers. NumPy has no bfloat16 and numba no float16, so a pointer to
uint16 holds bfloat16, and a pointer to int16 holds float16. One to uint8 holds FP8 (e4m3). `load`
and `store` convert.

A result's bits must not depend on where its code was inlined or unrolled. So nothing here, and no
kernel, lets LLVM reorder sums or choose whether to fuse a multiply-add.
"""

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from warmfleet.workers.cpu.machine import HAS_BFLOAT16_DOT, HAS_FLOAT16, HAS_FMA, LANES

_N = TypeVar("_N", bound=int)

BFLOAT16 = types.uint16
FLOAT16 = types.int16
FLOAT8 = types.uint8
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
FLOATS = ir.VectorType(ir.FloatType(), LANES)
INTS = ir.VectorType(I32, LANES)
_BYTES = ir.VectorType(I8, LANES)
_SHORTS = ir.VectorType(I16, LANES)
_HALVES = ir.VectorType(ir.HalfType(), LANES)


class _BFloat(ir.Type):  # type: ignore[misc]
    """Names LLVM's bfloat16 type, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _BFloat()  # llvmlite compares such types by identity


class _VectorType(types.Type):  # type: ignore[misc]
    """Is numba's type for a vector of `LANES` floats."""

    def __init__(self) -> None:
        super().__init__(f"float32x{LANES}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    """Tells numba to keep such a vector in a register."""

    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


VECTOR = _VectorType()


def instruction(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes `emit(builder, *values)` callable from compiled code.

    Arguments are cast to `parameters`. A parameter of None takes a pointer to anything, and `emit`
    gets it as a `Pointer`. A result of None is the first argument's type.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            values = cgutils.unpack_tuple(builder, packed[0])
            arguments = [
                Pointer(builder, value, given.dtype)
                if wanted is None
                else context.cast(builder, value, given, wanted)
                for value, given, wanted in zip(values, signature.args[0], parameters, strict=True)
            ]
            value = emit(builder, *arguments)
            return context.get_dummy_value() if value is None else value

        def resolve(typing_context: Any, *given: Any) -> Any:
            returned = given[0] if result is None else result
            return returned(types.StarArgTuple.from_types(given)), generate

        resolve.__name__ = emit.__name__
        return intrinsic(resolve)

    return decorate


def call(builder: Any, name: str, result: Any, *values: Any, **options: Any) -> Any:
    """Calls an LLVM intrinsic or a C function."""
    signature = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, values, **options)


def each_case(builder: Any, number: Any, cases: Iterable[_N]) -> Iterator[_N]:
    """Emits a switch: what the caller emits for a case runs when `number` has that value."""
    done = builder.append_basic_block()
    switch = builder.switch(number, done)
    for value in cases:
        case = builder.append_basic_block()
        switch.add_case(int(value), case)
        builder.position_at_end(case)
        yield value
        builder.branch(done)
    builder.position_at_end(done)


def shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    """Emits a vector of the named lanes. Those of `second` are numbered from `LANES`."""
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(lanes))


def broadcast(builder: Any, value: Any) -> Any:
    """Emits a vector that has `value` in every lane."""
    empty = ir.VectorType(value.type, LANES)(ir.Undefined)
    return shuffle(builder, builder.insert_element(empty, value, I32(0)), empty, [0] * LANES)


def multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """Emits a * b + c, which rounds once on a CPU that has the instruction, and else twice."""
    if HAS_FMA:
        return call(builder, f"llvm.fma.v{LANES}f32", FLOATS, a, b, c)
    return builder.fadd(builder.fmul(a, b), c)


def _lesser(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


def widen_small(builder: Any, bits: Any, exponent_bits: int, mantissa_bits: int) -> Any:
    """Emits float32 from a small float at the top of each lane. That has no infinity or NaN."""
    bias = 2 ** (exponent_bits - 1) - 1
    width = exponent_bits + mantissa_bits
    size = builder.and_(
        builder.lshr(bits, INTS(8 - exponent_bits)), INTS(2**width - 1 << 23 - mantissa_bits)
    )
    normal = builder.bitcast(builder.add(size, INTS(127 - bias << 23)), FLOATS)
    # A subnormal has no leading one, and twice the step. Only for those is this the lesser.
    subnormal = multiply_add(builder, normal, FLOATS(2.0), FLOATS(-(2.0 ** (1 - bias))))
    size = builder.bitcast(_lesser(builder, normal, subnormal), INTS)
    return builder.bitcast(builder.or_(size, builder.and_(bits, INTS(-1 << 31))), FLOATS)


def _widen_float8(builder: Any, codes: Any) -> Any:
    """Emits float32 from FP8 codes, by way of float16 where the CPU converts that."""
    if not HAS_FLOAT16:
        return widen_small(builder, builder.shl(builder.zext(codes, INTS), INTS(24)), 4, 3)
    # As a float16 whose exponent's first bit is 0, it is 256 times too small.
    bits = builder.and_(builder.shl(builder.sext(codes, _SHORTS), _SHORTS(7)), _SHORTS(~0x4000))
    return builder.fmul(builder.fpext(builder.bitcast(bits, _HALVES), FLOATS), FLOATS(256.0))


def _narrow_to_float8(builder: Any, vector: Any) -> Any:
    """Emits FP8 codes: rounded to the nearest, ties to even, and at most 448 in size."""
    bits = builder.bitcast(vector, INTS)
    size = builder.bitcast(builder.and_(bits, INTS(2**31 - 1)), FLOATS)
    size = _lesser(builder, size, FLOATS(448.0))
    normal = builder.bitcast(size, INTS)
    odd = builder.and_(builder.lshr(normal, INTS(20)), INTS(1))
    normal = builder.add(normal, builder.add(odd, INTS(2**19 - 1 - (120 << 23))))
    subnormal = builder.bitcast(builder.fadd(size, FLOATS(2.0**14)), INTS)  # whose step is 2**-9
    is_subnormal = builder.fcmp_ordered("<", size, FLOATS(2.0**-6))
    codes = builder.select(is_subnormal, subnormal, builder.lshr(normal, INTS(20)))
    sign = builder.and_(builder.lshr(bits, INTS(24)), INTS(0x80))
    return builder.trunc(builder.or_(codes, sign), _BYTES)


class Pointer:
    """Stands for a pointer while code is emitted, with the numba type of what it points to."""

    def __init__(self, builder: Any, value: Any, dtype: Any) -> None:
        self.builder = builder
        self.value = value
        self.dtype = dtype

    def __add__(self, offset: Any) -> "Pointer":
        offset = I64(offset) if isinstance(offset, int) else offset
        return Pointer(self.builder, self.builder.gep(self.value, [offset]), self.dtype)

    def read(self, kind: Any) -> Any:
        """Emits a load of the LLVM type `kind`, with no conversion."""
        return self.builder.load(self.builder.bitcast(self.value, kind.as_pointer()), align=1)

    def write(self, value: Any) -> None:
        """Emits a store, with no conversion."""
        target = self.builder.bitcast(self.value, value.type.as_pointer())
        self.builder.store(value, target, align=1)

    def load(self) -> Any:
        """Emits a load of `LANES` elements, widened to float32."""
        builder = self.builder
        if self.dtype == BFLOAT16:
            bits = builder.shl(builder.zext(self.read(_SHORTS), INTS), INTS(16))
            return builder.bitcast(bits, FLOATS)
        if self.dtype == FLOAT16:
            return builder.fpext(self.read(_HALVES), FLOATS)
        if self.dtype == FLOAT8:
            return _widen_float8(builder, self.read(_BYTES))
        return self.read(FLOATS)

    def store(self, vector: Any) -> None:
        """Emits a store of a vector, rounded to the type of the elements."""
        builder = self.builder
        if self.dtype == BFLOAT16 and HAS_BFLOAT16_DOT:
            name = "llvm.x86.avx512bf16.cvtneps2bf16.512"
            vector = call(builder, name, ir.VectorType(_BFLOAT, LANES), vector)
        elif self.dtype == BFLOAT16:  # to the nearest, ties to even
            bits = builder.bitcast(vector, INTS)
            odd = builder.and_(builder.lshr(bits, INTS(16)), INTS(1))
            bits = builder.add(bits, builder.add(odd, INTS(0x7FFF)))
            vector = builder.trunc(builder.lshr(bits, INTS(16)), _SHORTS)
        elif self.dtype == FLOAT16:
            vector = builder.fptrunc(vector, _HALVES)
        elif self.dtype == FLOAT8:
            vector = _narrow_to_float8(builder, vector)
        self.write(vector)

    def prefetch(self, is_near: bool) -> None:
        """Emits a prefetch: to the first-level cache if it is read soon, else to the second."""
        address = self.builder.bitcast(self.value, I8.as_pointer())
        level = I32(3 if is_near else 2)
        call(self.builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), level, I32(1))


@instruction(None, None, types.int64)
def at(builder: Any, pointer: Pointer, offset: Any) -> Any:
    """Returns the pointer `offset` elements further on."""
    return (pointer + offset).value


@instruction(types.CPointer(types.int64), None)
def as_longs(builder: Any, pointer: Pointer) -> Any:
    """Returns the same address as a pointer to int64."""
    return builder.bitcast(pointer.value, I64.as_pointer())


@instruction(None, None, None)
def typed_like(builder: Any, model: Pointer, pointer: Pointer) -> Any:
    """Returns the address of `pointer`, with the type of `model`."""
    return builder.bitcast(pointer.value, model.value.type)


@instruction(VECTOR, None, types.int64)
def load(builder: Any, pointer: Pointer, offset: Any) -> Any:
    """Loads a vector from `offset` elements further on, as float32."""
    return (pointer + offset).load()


@instruction(types.void, None, types.int64, VECTOR)
def store(builder: Any, pointer: Pointer, offset: Any, vector: Any) -> None:
    """Stores a vector `offset` elements further on, in the pointer's type."""
    (pointer + offset).store(vector)


def pair_up(builder: Any, first: Any, second: Any) -> Any:
    """Emits a vector whose lanes hold both vectors' values as bfloat16, ties away from zero."""
    low, high = (builder.add(builder.bitcast(v, INTS), INTS(0x8000)) for v in (first, second))
    return builder.or_(builder.lshr(low, INTS(16)), builder.and_(high, INTS(-1 << 16)))


def widen_pair(builder: Any, pairs: Any, which: int) -> Any:
    """Emits float32 from the first or the second bfloat16 of each 32-bit lane."""
    bits = builder.and_(pairs, INTS(-1 << 16)) if which else builder.shl(pairs, INTS(16))
    return builder.bitcast(bits, FLOATS)


def dot_pairs(builder: Any, a: Any, b: Any, sums: Any) -> Any:
    """Emits sums + the dot product of the two bfloat16 pairs in each lane."""
    if HAS_BFLOAT16_DOT:
        a = builder.bitcast(a, ir.VectorType(_BFLOAT, 2 * LANES))
        b = builder.bitcast(b, ir.VectorType(_BFLOAT, 2 * LANES))
        return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, a, b)
    for which in (1, 0):  # in the instruction's own order
        left = widen_pair(builder, a, which)
        sums = multiply_add(builder, left, widen_pair(builder, b, which), sums)
    return sums


@instruction(types.void, None, None)
def copy_line(builder: Any, target: Pointer, source: Pointer) -> None:
    """Copies one cache line."""
    target.write(source.read(ir.VectorType(I32, 16)))


@instruction(types.void, None)
def prefetch(builder: Any, pointer: Pointer) -> None:
    """Fetches a line into the second-level cache."""
    pointer.prefetch(is_near=False)


@instruction(types.int64, None)
def per_line(builder: Any, pointer: Pointer) -> Any:
    """Returns the number of the pointer's elements in a cache line."""
    return I64(512 // pointer.dtype.bitwidth)


splat = instruction(VECTOR, types.float32)(broadcast)
fma = instruction(VECTOR, VECTOR, VECTOR, VECTOR)(multiply_add)
minimum = instruction(VECTOR, VECTOR, VECTOR)(_lesser)


@instruction(VECTOR, VECTOR, VECTOR)
def maximum(builder: Any, a: Any, b: Any) -> Any:
    """Returns the greater value in each lane, or `b` where either is NaN."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@instruction(VECTOR, VECTOR, VECTOR, VECTOR, VECTOR)
def where_less(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """Returns `then` in the lanes where a < b, and `otherwise` in the rest."""
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


@instruction(types.float32, VECTOR)
def lane_sum(builder: Any, vector: Any) -> Any:
    """Returns the sum of a vector's lanes, by adding its halves again and again."""
    size = LANES
    while size > 1:
        size //= 2
        low = shuffle(builder, vector, vector, list(range(size)))
        high = shuffle(builder, vector, vector, list(range(size, 2 * size)))
        vector = builder.fadd(low, high)
    return builder.extract_element(vector, I32(0))


@instruction(types.float32, VECTOR)
def lane_max(builder: Any, vector: Any) -> Any:
    """Returns the greatest of a vector's lanes, none of which may be NaN."""
    name = f"llvm.vector.reduce.fmax.v{LANES}f32"
    return call(builder, name, ir.FloatType(), vector, fastmath=("nnan",))


def _exp(builder: Any, x: Any) -> Any:
    """Emits e**x, within 3e-7 for x up to 88. It is 0 below -60, so no product is subnormal."""
    shifter = FLOATS(1.5 * 2**23 + 127)  # adding it leaves a biased exponent in the low bits
    shifted = multiply_add(builder, x, FLOATS(1 / math.log(2)), shifter)
    power = builder.fsub(shifted, shifter)
    rest = multiply_add(builder, power, FLOATS(-355 / 512), x)  # log 2 in two parts; this is exact
    rest = multiply_add(builder, power, FLOATS(355 / 512 - math.log(2)), rest)
    # e**x = 2**power * e**rest, and `rest` is small enough for a short Taylor series.
    series = FLOATS(1 / math.factorial(6))
    for degree in reversed(range(6)):
        series = multiply_add(builder, series, rest, FLOATS(1 / math.factorial(degree)))
    scale = builder.bitcast(builder.shl(builder.bitcast(shifted, INTS), INTS(23)), FLOATS)
    tiny = builder.fcmp_ordered("<", x, FLOATS(-60.0))
    return builder.select(tiny, FLOATS(0.0), builder.fmul(series, scale))


exp = instruction(VECTOR, VECTOR)(_exp)


def _times_sigmoid(builder: Any, value: Any, x: Any) -> Any:
    """Emits value / (1 + e**-x), which is value * sigmoid(x)."""
    decay = _exp(builder, _lesser(builder, FLOATS(80.0), builder.fneg(x)))
    return builder.fdiv(value, builder.fadd(FLOATS(1.0), decay))


times_sigmoid = instruction(VECTOR, VECTOR, VECTOR)(
    _times_sigmoid
)  # (value, x): value * sigmoid(x)


@instruction(VECTOR, VECTOR, types.float32)
def soft_cap(builder: Any, x: Any, cap: Any) -> Any:
    """Returns cap * tanh(x / cap)."""
    # tanh(y) = 2 * sigmoid(2 * y) - 1
    slope = broadcast(builder, builder.fdiv(cap.type(2.0), cap))
    cap = broadcast(builder, cap)
    return builder.fsub(
        _times_sigmoid(builder, builder.fadd(cap, cap), builder.fmul(x, slope)), cap
    )


def _define_operator(function: Any, name: str) -> None:
    """Lets compiled code use a Python operator on two vectors, as LLVM's instruction `name`."""

    @type_callable(function)  # type: ignore[untyped-decorator]
    def resolve(context: Any) -> Any:
        return lambda a, b: VECTOR if a == b == VECTOR else None

    @lower_builtin(function, _VectorType, _VectorType)  # type: ignore[untyped-decorator]
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return getattr(builder, name)(*values)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
