"""SIMD vectors for kernels, in portable LLVM IR.

A vector has any constant size; LLVM splits it over the registers that the processor has. Vectors
take arithmetic, bitwise and comparison operators, with each other or with a scalar on the right.
`>>` shifts zeros in. Arrays are contiguous and indexed as if flat.
These functions work only inside kernels.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from gradwood.runtime.kernels.compiler.intrinsics import call, intrinsic

_INDEX = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, dtype: Any, size: int) -> None:
        self.dtype, self.size = dtype, size
        super().__init__(f"Vector({dtype} x {size})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.size))


def _element(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    """Point at an element, checking the index if bounds checks are on."""
    fields = context.make_array(kind)(context, builder, array)
    if context.enable_boundscheck:
        with cgutils.if_unlikely(builder, builder.icmp_unsigned(">=", index, fields.nitems)):
            context.call_conv.return_user_exc(builder, IndexError, ("vector is out of bounds",))
    return builder.gep(fields.data, [index])


def _address(context: Any, builder: Any, kind: Any, array: Any, start: Any, size: int) -> Any:
    """Point at `size` elements from `start`, as a vector."""
    _element(context, builder, kind, array, builder.add(start, start.type(size - 1)))
    vector = ir.VectorType(context.get_data_type(kind.dtype), size)
    return builder.bitcast(_element(context, builder, kind, array, start), vector.as_pointer())


@intrinsic(prefer_literal=True)
def load(typing: Any, array: Any, start: Any, size: Any) -> Any:
    """Return array[start : start + size], for a constant size."""
    result = Vector(array.dtype, size.literal_value)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, array, arguments[0], arguments[1], result.size)
        return builder.load(address, align=1)

    return result(array, types.intp, size), emit


@intrinsic
def store(typing: Any, array: Any, start: Any, vector: Any) -> Any:
    """Write a vector of the array's type at array[start:]."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, array, arguments[0], arguments[1], vector.size)
        builder.store(arguments[2], address, align=1)

    return types.void(array, types.intp, Vector(array.dtype, vector.size)), emit


@intrinsic
def load_pair(typing: Any, pairs: Any, index: Any) -> Any:
    """Return pairs[index] as a vector: one int64 of packed pairs (n,), or two of wide (n, 2)."""
    width = pairs.ndim

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = builder.mul(arguments[1], arguments[1].type(width))
        return builder.load(_address(context, builder, pairs, arguments[0], start, width), align=8)

    return Vector(types.int64, width)(pairs, types.uint64), emit


@intrinsic
def add_pair(typing: Any, sums: Any, start: Any, index: Any, pair: Any) -> Any:
    """Add what `load_pair` returned to sums[start + index], in one memory update."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def address_of(at: Any) -> Any:
            first = builder.mul(at, at.type(pair.size))
            return _address(context, builder, sums, arguments[0], first, pair.size)

        if context.enable_boundscheck:
            address_of(builder.add(arguments[1], arguments[2]))
        # In two steps, so that LLVM hoists the first out of the loop.
        address = builder.gep(address_of(arguments[1]), [arguments[2]], inbounds=True)
        builder.store(builder.add(builder.load(address, align=8), arguments[3]), address, align=8)

    return types.void(sums, types.uint64, types.uint64, pair), emit


def _broadcast(context: Any, builder: Any, value: Any, kind: Any, vector: Vector) -> Any:
    """Return a vector as it is, and a scalar in every lane."""
    if isinstance(kind, Vector):
        return value
    empty = context.get_value_type(vector)(ir.Undefined)
    scalar = context.cast(builder, value, kind, vector.dtype)
    first = builder.insert_element(empty, scalar, _INDEX(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(_INDEX, vector.size)(None))


@intrinsic(prefer_literal=True)
def full(typing: Any, size: Any, value: Any) -> Any:
    """Return a vector with a value in every lane."""
    result = Vector(types.unliteral(value), size.literal_value)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _broadcast(context, builder, arguments[1], value, result)

    return result(size, value), emit


@intrinsic
def where(typing: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    """Choose lane by lane. Either choice may be a scalar."""
    model = if_false if isinstance(if_false, Vector) else if_true
    result = model if isinstance(model, Vector) else Vector(model, mask.size)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = _broadcast(context, builder, arguments[1], if_true, result)
        second = _broadcast(context, builder, arguments[2], if_false, result)
        return builder.select(arguments[0], first, second)

    return result(mask, if_true, if_false), emit


@intrinsic
def count(typing: Any, mask: Any) -> Any:
    """Return the number of true lanes, of at most 32."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = builder.bitcast(arguments[0], ir.IntType(mask.size))
        return builder.ctpop(builder.zext(bits, context.get_value_type(types.int64)))

    return types.int64(mask), emit


@intrinsic(prefer_literal=True)
def gather(typing: Any, table: Any, offset: Any, codes: Any, start: Any, size: Any) -> Any:
    """Return table[offset + codes[start : start + size]], reading the codes as unsigned."""
    result = Vector(table.dtype, size.literal_value)

    # Lane by lane, since many processors' own gather instruction is slower than that.
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values, first, indices, begin, _ = arguments
        vector = context.get_value_type(result)(ir.Undefined)
        for lane in range(result.size):
            at = builder.add(begin, begin.type(lane))
            code = builder.load(_element(context, builder, codes, indices, at))
            at = builder.add(first, builder.zext(code, first.type))
            value = builder.load(_element(context, builder, table, values, at))
            vector = builder.insert_element(vector, value, _INDEX(lane))
        return vector

    return result(table, types.intp, codes, types.intp, size), emit


@intrinsic
def look_up(typing: Any, table: Any, codes: Any) -> Any:
    """Return table[codes & 15], for a vector of 16 bytes and one of any number of bytes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        entries, indices = arguments
        indices = builder.and_(indices, indices.type([15] * codes.size))
        if codes.size == 32 and "+avx2" in context.codegen().magic_tuple()[2].split(","):
            # Left to itself, LLVM takes several shuffles where this one will do.
            lanes = ir.VectorType(_INDEX, 32)([*range(16)] * 2)
            twice = builder.shuffle_vector(entries, entries, lanes)
            return call(builder, "llvm.x86.avx2.pshuf.b", twice.type, twice, indices)
        vector = indices
        for lane in map(_INDEX, range(codes.size)):
            entry = builder.extract_element(entries, builder.extract_element(indices, lane))
            vector = builder.insert_element(vector, entry, lane)
        return vector

    return codes(table, codes), emit


def _define(function: Callable[..., Any], on_integers: str, on_floats: str = "") -> None:
    """Give vectors an operator, named by the IR builder's methods or by a comparison's sign."""
    compares = not on_integers.isidentifier()

    @type_callable(function)
    def typing(context: Any) -> Any:
        def result(left: Any, right: Any) -> Any:
            if isinstance(left, Vector) and (right == left or isinstance(right, types.Number)):
                return Vector(types.boolean, left.size) if compares else left
            return None

        return result

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector, other = signature.args
        pair = arguments[0], _broadcast(context, builder, arguments[1], other, vector)
        is_float = isinstance(vector.dtype, types.Float)
        if not compares:
            return getattr(builder, on_floats if is_float else on_integers)(*pair)
        if is_float:
            compare = builder.fcmp_unordered if on_integers == "!=" else builder.fcmp_ordered
        else:
            compare = builder.icmp_signed if vector.dtype.signed else builder.icmp_unsigned
        return compare(on_integers, *pair)

    lower_builtin(function, Vector, Vector)(emit)
    lower_builtin(function, Vector, types.Number)(emit)


_define(operator.add, "add", "fadd")
_define(operator.sub, "sub", "fsub")
_define(operator.mul, "mul", "fmul")
_define(operator.and_, "and_")
_define(operator.rshift, "lshr")
_define(operator.eq, "==")
_define(operator.ne, "!=")
_define(operator.gt, ">")
_define(operator.le, "<=")
