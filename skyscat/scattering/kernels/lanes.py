"""Explicit SIMD for Numba: short stacks of 16-lane vectors that stay in registers.

LLVM's loop vectoriser does not keep a block of accumulators in registers, which is what a
stencil needs to approach the processor's peak. These intrinsics emit plain LLVM vector
operations, which LLVM splits to fit whatever registers the processor has.

Arrays are C-contiguous, and an index names the first element touched: omitted trailing indices
are zero. Nothing is bounds-checked. A stack's size must be known when it is compiled: it is a
constant, or else the length of a tuple or of another stack. In arithmetic, a scalar or a stack of one is
broadcast.

Where a vector takes several registers, a block of them would spill. So the hottest loops go
through the lanes in *parts* of one register each: see `part_lanes` and `load_part`.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.typing import Signature
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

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


def _size(size: types.IntegerLiteral | types.BaseTuple | Stack) -> int:
    if isinstance(size, Stack):
        return size.size
    return int(len(size) if isinstance(size, types.BaseTuple) else size.literal_value)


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


def _reader(step: int, *, repeated: bool) -> Callable[..., ir.Value]:
    """Give the code that reads every `step`-th vector or, if `repeated`, scalar."""

    def read(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        stack, start = signature.return_type, _address(context, builder, signature, args)
        if repeated:
            scalars = [builder.load(cgutils.gep(builder, start, i * step)) for i in range(stack.size)]
            return cgutils.pack_array(builder, [_repeat(builder, scalar, stack.lanes) for scalar in scalars])
        addresses = _vector_addresses(builder, start, stack.size * step, stack.lanes)[::step]
        return cgutils.pack_array(builder, [builder.load(address, align=4) for address in addresses])

    return read


def _makers(lanes_of: Callable[[types.Float], int], step: int) -> tuple[Intrinsic, Intrinsic, Intrinsic]:
    """Define the three ways to make a stack, for a number of lanes that depends on the precision."""

    @_intrinsic
    def zeros(_: object, like: types.Array, size: types.Type) -> Typed:
        """Make `size` vectors of zeros of the precision of the array `like`."""
        stack = Stack(like.dtype, _size(size), lanes_of(like.dtype))
        return stack(like, size), lambda context, *_: context.get_value_type(stack)(None)

    @_intrinsic
    def load(_: object, array: types.Array, index: types.BaseTuple, size: types.Type) -> Typed:
        """Read `size` consecutive vectors."""
        stack = Stack(array.dtype, _size(size), lanes_of(array.dtype))
        return stack(array, index, size), _reader(1, repeated=False)

    @_intrinsic
    def spread(_: object, array: types.Array, index: types.BaseTuple, size: types.Type) -> Typed:
        """Read `size` outputs, `step` apart, of a stencil's weights ``[kind, tap, output]`` into vectors.

        Each fills every lane, and an index of the lane is ignored, unless the weights have a fourth axis.
        """
        stack = Stack(array.dtype, _size(size), lanes_of(array.dtype))
        return stack(array, index, size), _reader(step, repeated=array.ndim < 4)

    return zeros, load, spread


zeros, load, spread = _makers(lambda _: LANES, 1)
zeros_part, load_part, spread_part = _makers(_part_lanes, 2)  # the real, or the imaginary, parts of filters


def _output_addresses(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values, stack: Stack
) -> list[ir.Value]:
    """Point at a stack ``[filter, channel]`` in every second output of a tile ``[row, output, channel]``."""
    tile, _, filters, _ = signature.args
    first = _address(context, builder, signature, args)
    channels = builder.extract_value(context.make_array(tile)(context, builder, args[0]).shape, 2)
    addresses = []
    for k in range(_size(filters)):
        start = builder.gep(first, [builder.mul(channels, channels.type(2 * k * LANES))])
        addresses += _vector_addresses(builder, start, stack.size // _size(filters), stack.lanes)
    return addresses


@_intrinsic
def load_outputs(
    _: object, tile: types.Array, index: types.BaseTuple, filters: types.Type, size: types.Type
) -> Typed:
    """Read the real, or the imaginary, parts of some `filters` for `size` channels."""
    stack = Stack(tile.dtype, _size(filters) * _size(size), _part_lanes(tile.dtype))

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        addresses = _output_addresses(context, builder, signature, args, stack)
        return cgutils.pack_array(builder, [builder.load(address, align=4) for address in addresses])

    return stack(tile, index, filters, size), emit


@_intrinsic
def store_outputs(
    _: object, tile: types.Array, index: types.BaseTuple, filters: types.Type, stack: Stack
) -> Typed:
    """Write what `load_outputs` reads."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> None:
        for i, address in enumerate(_output_addresses(context, builder, signature, args, stack)):
            builder.store(builder.extract_value(args[3], i), address, align=4)

    return types.none(tile, index, filters, stack), emit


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
def inner(_: object, left: Stack, right: Stack) -> Typed:
    """Transpose `outer`: cut `right` into a stack for each vector of `left`, and sum their products."""
    size = right.size // left.size

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        factors = _vectors(context, builder, args[0], left, left)
        vectors = _vectors(context, builder, args[1], right, right)
        terms = [builder.fmul(factors[i // size], vector, flags=_FUSABLE) for i, vector in enumerate(vectors)]
        add = functools.partial(builder.fadd, flags=_FUSABLE)
        return cgutils.pack_array(builder, [functools.reduce(add, terms[i::size]) for i in range(size)])

    return Stack(left.dtype, size, left.lanes)(left, right), emit


@_intrinsic
def split(_: object, stack: Stack, parts: types.Type) -> Typed:
    """Cut a stack into a tuple of equal stacks."""
    size = stack.size // _size(parts)

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        vectors = _vectors(context, builder, args[0], stack, stack)
        stacks = [vectors[i : i + size] for i in range(0, stack.size, size)]
        return cgutils.pack_array(builder, [cgutils.pack_array(builder, p) for p in stacks])

    return types.UniTuple(Stack(stack.dtype, size, stack.lanes), _size(parts))(stack, parts), emit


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


def _widest(operands: Sequence[types.Type]) -> Stack | None:
    return max((kind for kind in operands if isinstance(kind, Stack)), key=_size, default=None)


def _apply(
    operation: Callable[..., ir.Value],
    context: BaseContext,
    builder: ir.IRBuilder,
    signature: Signature,
    args: Values,
) -> ir.Value:
    """Emit ``operation(builder, *vectors)`` for each vector of a stack, with broadcasting."""
    operands = zip(args, signature.args, strict=True)
    columns = [_vectors(context, builder, value, kind, signature.return_type) for value, kind in operands]
    return cgutils.pack_array(builder, [operation(builder, *row) for row in zip(*columns, strict=True)])


def _lanewise(operation: Callable[..., ir.Value]) -> Intrinsic:
    """Make an intrinsic that applies an `operation` to a tuple of operands."""

    @_intrinsic
    def apply(_: object, operands: types.BaseTuple) -> Typed:
        stack = _widest(operands)
        assert stack

        def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
            values = cgutils.unpack_tuple(builder, args[0])
            return _apply(operation, context, builder, stack(*operands), values)

        return stack(operands), emit

    return apply


def _define_operator(function: Callable[..., object], operation: Callable[..., ir.Value]) -> None:
    """Emit an operator's code in place. An overload would be compiled for each pair of types."""
    type_callable(function)(lambda _: lambda a, b: _widest((a, b)))
    for operands in ((Stack, Stack), (Stack, types.Number), (types.Number, Stack)):
        lower_builtin(function, *operands)(functools.partial(_apply, operation))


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
