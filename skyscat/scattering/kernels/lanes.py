"""Explicit SIMD for Numba: short stacks of 16-lane vectors that stay in registers.

LLVM's loop vectoriser does not keep a block of accumulators in registers, which is what a
stencil needs to approach the processor's peak. These intrinsics emit plain LLVM vector
operations, which LLVM splits to fit whatever registers the processor has.

Arrays are C-contiguous, and an index names the first element touched: omitted trailing indices
are zero. Nothing is bounds-checked. Stack sizes must be compile-time constants. In arithmetic,
a scalar or a stack of one is broadcast.

Where a vector takes several registers, a block of them would spill. So the hottest loops go
through the lanes in *parts* of one register each: see `part_lanes` and `load_part`.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.typing import Signature
from numba.extending import intrinsic, models, overload, register_model

LANES = 16  # the symmetries of the HEALPix grid, and the float32 values in a cache line
CACHE_LINE = 64  # bytes
# The processor that Numba compiles for: this one, unless NUMBA_CPU_FEATURES describes another.
_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
WIDE_REGISTERS = "+avx512f" in _FEATURES.split(",")  # and 32 of them, not 16

_FUSABLE = ("contract",)

Vectors: TypeAlias = Any  # a stack inside a kernel, whose arithmetic only Numba knows
Intrinsic: TypeAlias = Callable[..., Vectors]
Values: TypeAlias = Sequence[ir.Value]
# A signature and the code for it, or None if the types do not fit.
Typed: TypeAlias = tuple[Signature, Callable[..., ir.Value]] | None

_intrinsic: Callable[[Callable[..., Typed]], Intrinsic] = intrinsic(prefer_literal=True)


class Stack(types.Type):
    """The Numba type of `size` vectors, or parts of vectors."""

    def __init__(self, dtype: types.Float, size: int, lanes: int = LANES) -> None:
        self.dtype, self.size, self.lanes = dtype, size, lanes
        super().__init__(f"Stack({dtype}, {size}, {lanes})")


def _part_lanes(dtype: types.Float) -> int:
    return int((512 if WIDE_REGISTERS else 256) // dtype.bitwidth)


@register_model(Stack)
class _StackModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, stack: Stack) -> None:
        vector = ir.VectorType(manager.lookup(stack.dtype).get_value_type(), stack.lanes)
        super().__init__(manager, stack, ir.ArrayType(vector, stack.size))


def _address(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
    """Point at ``args[0][args[1]]``."""
    array, index = signature.args[:2]
    indices = [
        context.cast(builder, value, kind, types.intp)
        for value, kind in zip(cgutils.unpack_tuple(builder, args[1]), index, strict=True)
    ]
    indices = indices[: array.ndim] + [context.get_constant(types.intp, 0)] * (array.ndim - len(indices))
    struct = context.make_array(array)(context, builder, args[0])
    return cgutils.get_item_pointer(context, builder, array, struct, indices)


def _vector_addresses(
    builder: ir.IRBuilder, address: ir.Value, count: int, lanes: int = LANES
) -> list[ir.Value]:
    first = builder.bitcast(address, ir.VectorType(address.type.pointee, lanes).as_pointer())
    return [cgutils.gep(builder, first, i * LANES // lanes) for i in range(count)]


def _repeat(builder: ir.IRBuilder, scalar: ir.Value, lanes: int) -> ir.Value:
    empty = ir.VectorType(scalar.type, lanes)(None)
    seed = builder.insert_element(empty, scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(seed, empty, ir.VectorType(ir.IntType(32), lanes)(None))


def _vectors(
    context: BaseContext, builder: ir.IRBuilder, value: ir.Value, kind: types.Type, like: Stack
) -> Values:
    """Broadcast a stack or a scalar to the vectors of a stack of type `like`."""
    if not isinstance(kind, Stack):
        return [_repeat(builder, context.cast(builder, value, kind, like.dtype), like.lanes)] * like.size
    return [builder.extract_value(value, i % kind.size) for i in range(like.size)]


def _call(builder: ir.IRBuilder, name: str, result: ir.Type, args: Values, **flags: str) -> ir.Value:
    """Call the LLVM intrinsic `name` for the vector type of the last argument."""
    bits = 32 if isinstance(args[-1].type.element, ir.FloatType) else 64
    signature = ir.FunctionType(result, [arg.type for arg in args])
    name = f"llvm.{name}.v{args[-1].type.count}f{bits}"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args, **flags)


def _read_vectors(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values
) -> ir.Value:
    stack, start = signature.return_type, _address(context, builder, signature, args)
    addresses = _vector_addresses(builder, start, stack.size, stack.lanes)
    return cgutils.pack_array(builder, [builder.load(address, align=4) for address in addresses])


def _read_scalars(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values
) -> ir.Value:
    stack, start = signature.return_type, _address(context, builder, signature, args)
    scalars = [builder.load(cgutils.gep(builder, start, i)) for i in range(stack.size)]
    return cgutils.pack_array(builder, [_repeat(builder, scalar, stack.lanes) for scalar in scalars])


def _makers(lanes_of: Callable[[types.Float], int]) -> tuple[Intrinsic, Intrinsic, Intrinsic]:
    """Define the three ways to make a stack, for a number of lanes that depends on the precision."""

    @_intrinsic
    def zeros(_: object, like: types.Array, size: types.IntegerLiteral) -> Typed:
        """Make `size` vectors of zeros of the precision of the array `like`."""
        stack = Stack(like.dtype, size.literal_value, lanes_of(like.dtype))
        return stack(like, size), lambda context, *_: context.get_value_type(stack)(None)

    @_intrinsic
    def load(_: object, array: types.Array, index: types.BaseTuple, size: types.IntegerLiteral) -> Typed:
        """Read `size` consecutive vectors."""
        stack = Stack(array.dtype, size.literal_value, lanes_of(array.dtype))
        return stack(array, index, size), _read_vectors

    @_intrinsic
    def spread(_: object, array: types.Array, index: types.BaseTuple, size: types.IntegerLiteral) -> Typed:
        """Read `size` consecutive outputs of a stencil's weights ``[kind, tap, output]`` into vectors.

        Each fills every lane, and an index of the lane is ignored, unless the weights have a fourth axis.
        """
        stack = Stack(array.dtype, size.literal_value, lanes_of(array.dtype))
        return stack(array, index, size), _read_vectors if array.ndim == 4 else _read_scalars

    return zeros, load, spread


zeros, load, spread = _makers(lambda _: LANES)
zeros_part, load_part, spread_part = _makers(_part_lanes)


@_intrinsic
def part_lanes(_: object, like: types.Array) -> Typed:
    """Count the lanes in a part, at the precision of the array `like`."""
    lanes = _part_lanes(like.dtype)
    return types.intp(like), lambda context, *_: context.get_constant(types.intp, lanes)


@_intrinsic
def store(_: object, array: types.Array, index: types.BaseTuple, stack: Stack) -> Typed:
    """Write a stack as consecutive vectors."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> None:
        start = _address(context, builder, signature, args)
        for i, address in enumerate(_vector_addresses(builder, start, stack.size, stack.lanes)):
            builder.store(builder.extract_value(args[2], i), address, align=4)

    return (types.none(array, index, stack), emit) if array.dtype == stack.dtype else None


@_intrinsic
def prefetch(_: object, array: types.Array, index: types.BaseTuple) -> Typed:
    """Start to bring a vector into the second-level cache. An index beyond the array does no harm."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> None:
        start = builder.bitcast(_address(context, builder, signature, args), cgutils.voidptr_t)
        read, second_level, data = map(ir.IntType(32), (0, 2, 1))
        kind = ir.FunctionType(ir.VoidType(), [start.type, read.type, second_level.type, data.type])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for offset in range(0, LANES * array.dtype.bitwidth // 8, CACHE_LINE):
            builder.call(function, [cgutils.gep(builder, start, offset), read, second_level, data])

    return types.none(array, index), emit


@_intrinsic
def outer(_: object, left: Stack, right: Stack) -> Typed:
    """Multiply every vector of `left` by every vector of `right`, `left` slowest."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        products = [
            builder.fmul(a, b, flags=_FUSABLE)
            for a in _vectors(context, builder, args[0], left, left)
            for b in _vectors(context, builder, args[1], right, right)
        ]
        return cgutils.pack_array(builder, products)

    return Stack(left.dtype, left.size * right.size, left.lanes)(left, right), emit


@_intrinsic
def split(_: object, stack: Stack, parts: types.IntegerLiteral) -> Typed:
    """Cut a stack into a tuple of equal stacks."""
    size = stack.size // parts.literal_value

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        vectors = _vectors(context, builder, args[0], stack, stack)
        stacks = [vectors[i : i + size] for i in range(0, stack.size, size)]
        return cgutils.pack_array(builder, [cgutils.pack_array(builder, p) for p in stacks])

    return types.UniTuple(Stack(stack.dtype, size, stack.lanes), parts.literal_value)(stack, parts), emit


@_intrinsic
def total(_: object, stack: Stack) -> Typed:
    """Sum the lanes of a stack of one."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        vector, zero = builder.extract_value(args[0], 0), context.get_constant(stack.dtype, 0)
        return _call(builder, "vector.reduce.fadd", zero.type, [zero, vector], fastmath="reassoc")

    return stack.dtype(stack), emit


@_intrinsic
def accumulate(_: object, array: types.Array, index: types.BaseTuple, stack: Stack) -> Typed:
    """Add a stack of one, at either precision, to a vector of a float64 array."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> None:
        address = _vector_addresses(builder, _address(context, builder, signature, args), 1)[0]
        vector = builder.fpext(builder.extract_value(args[2], 0), address.type.pointee)
        builder.store(builder.fadd(builder.load(address, align=8), vector), address, align=8)

    return (types.none(array, index, stack), emit) if array.dtype == types.float64 else None


@_intrinsic
def take(_: object, stack: Stack, array: types.Array, index: types.BaseTuple, keep: Stack) -> Typed:
    """Give lane i of a stack of one the lane ``array[index][i]``; if negative, lane i of `keep`."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        start = _address(context, builder, types.none(array, index), args[1:3])
        order = builder.load(_vector_addresses(builder, start, 1)[0], align=4)
        source, result = (builder.extract_value(args[i], 0) for i in (0, 3))
        # LLVM folds each pass into permutations of one register.
        width = _part_lanes(stack.dtype)
        within = builder.and_(order, order.type([width - 1] * LANES))
        for first in range(0, LANES, width):
            lanes = ir.VectorType(ir.IntType(32), width)(list(range(first, first + width)))
            part, taken = builder.shuffle_vector(source, source, lanes), source
            for lane in map(ir.IntType(32), range(LANES)):
                value = builder.extract_element(part, builder.extract_element(within, lane))
                taken = builder.insert_element(taken, value, lane)
            chosen = builder.icmp_signed(">=", order, order.type([first] * LANES))
            result = builder.select(chosen, taken, result)
        return cgutils.pack_array(builder, [result])

    return stack(stack, array, index, keep), emit


def _lanewise(operation: Callable[..., ir.Value]) -> Intrinsic:
    """Make an intrinsic of ``operation(builder, *vectors)``, with broadcasting."""

    @_intrinsic
    def apply(_: object, operands: types.BaseTuple) -> Typed:
        stack = max((k for k in operands if isinstance(k, Stack)), key=lambda k: k.size)

        def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
            columns = [
                _vectors(context, builder, value, kind, stack)
                for value, kind in zip(cgutils.unpack_tuple(builder, args[0]), operands, strict=True)
            ]
            results = [operation(builder, *row) for row in zip(*columns, strict=True)]
            return cgutils.pack_array(builder, results)

        return stack(operands), emit

    return apply


def _define_operator(function: Callable[..., object], operation: Callable[..., ir.Value]) -> None:
    apply = _lanewise(operation)

    def applied(a, b):  # type: ignore[no-untyped-def]
        return apply((a, b))

    applied.__qualname__ += f"_{function.__name__}"  # for the reason that `runtime._helper` gives

    @overload(function, jit_options={"forceinline": True})
    def _(a, b):  # type: ignore[no-untyped-def]  # Numba wants both signatures to be alike
        return applied if isinstance(a, Stack) or isinstance(b, Stack) else None


_define_operator(operator.add, lambda builder, a, b: builder.fadd(a, b, flags=_FUSABLE))
_define_operator(operator.sub, lambda builder, a, b: builder.fsub(a, b, flags=_FUSABLE))
_define_operator(operator.mul, lambda builder, a, b: builder.fmul(a, b, flags=_FUSABLE))
_define_operator(operator.truediv, lambda builder, a, b: builder.fdiv(a, b))


def _signed_root(builder: ir.IRBuilder, a: ir.Value) -> ir.Value:
    root = _call(builder, "sqrt", a.type, [_call(builder, "fabs", a.type, [a])])
    return _call(builder, "copysign", a.type, [root, a])


# sqrt((a,)) for sign(a) sqrt|a|, and select((a, b, c, d)) for "c where a > b, else d".
sqrt = _lanewise(_signed_root)
select = _lanewise(lambda builder, a, b, c, d: builder.select(builder.fcmp_ordered(">", a, b), c, d))
