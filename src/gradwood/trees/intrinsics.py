"""Machine operations that only growth needs. The general ones are in `runtime.vectors`."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from gradwood.runtime.kernels.vectors import Vector, address_of, intrinsic

_INT32, _INT64, _FLOAT64 = ir.IntType(32), ir.IntType(64), ir.DoubleType()

# Between 2**52 and 2**53 a float64's low bits count in ones. Adding this number therefore converts
# to and from int64 in two vector instructions, where AVX2 has no conversion of its own.
_SHIFT, _SHIFT_BITS = _FLOAT64(1.5 * 2.0**52), _INT64(0x4338000000000000)


@intrinsic
def round_to_integer(_: Any, value: Any) -> Any:
    """Round a float64 below 2**51 in size to the nearest int64."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.sub(builder.bitcast(builder.fadd(arguments[0], _SHIFT), _INT64), _SHIFT_BITS)

    return types.int64(types.float64), emit


@intrinsic
def to_float(_: Any, value: Any) -> Any:
    """Convert an int64 below 2**51 in size to float64."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        shifted = builder.bitcast(builder.add(arguments[0], _SHIFT_BITS), _FLOAT64)
        return builder.fsub(shifted, _SHIFT)

    return types.float64(types.int64), emit


@intrinsic
def bits_of(_: Any, value: Any) -> Any:
    """Return a float64's bits as an int64. Floats that are not negative sort as their bits do."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], _INT64)

    return types.int64(types.float64), emit


@intrinsic
def low_float(_: Any, word: Any) -> Any:
    """Return the float32 in the low half of a uint64."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(builder.trunc(arguments[0], _INT32), ir.FloatType())

    return types.float32(types.uint64), emit


@intrinsic
def flat(_: Any, array: Any) -> Any:
    """View a C-ordered array in one dimension, where the compiler knows every stride."""
    if array.layout != "C":
        return None
    kind = array.copy(ndim=1)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        whole = context.make_array(array)(context, builder, arguments[0])
        view = context.make_array(kind)(context, builder)
        size = whole.itemsize
        context.populate_array(
            view, data=whole.data, shape=[whole.nitems], strides=[size], itemsize=size, meminfo=None
        )
        return view._getvalue()

    return kind(array), emit


@intrinsic
def load_pair(_: Any, pairs: Any, index: Any) -> Any:
    """Return pairs[index] as a vector: one int64 of packed pairs (n,), or two of wide (n, 2)."""
    width = pairs.ndim

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = builder.mul(arguments[1], _INT64(width))
        return builder.load(
            address_of(context, builder, pairs, arguments[0], start, width), align=8
        )

    return Vector(types.int64, width)(pairs, types.uint64), emit


@intrinsic
def add_pair(_: Any, sums: Any, start: Any, index: Any, pair: Any) -> Any:
    """Add what `load_pair` returned to sums[start + index], in one memory update."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def place(at: Any) -> Any:
            first = builder.mul(at, _INT64(pair.size))
            return address_of(context, builder, sums, arguments[0], first, pair.size)

        if context.enable_boundscheck:
            place(builder.add(arguments[1], arguments[2]))
        # In two steps, so that the first leaves the loop.
        address = builder.gep(place(arguments[1]), [arguments[2]], inbounds=True)
        builder.store(builder.add(builder.load(address, align=8), arguments[3]), address, align=8)

    return types.void(sums, types.uint64, types.uint64, pair), emit


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start fetching array[index] into the cache. Any index is safe."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        byte = ir.IntType(8).as_pointer()
        kind = ir.FunctionType(ir.VoidType(), [byte, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        data = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), byte)
        builder.call(function, [address, _INT32(0), _INT32(3), _INT32(1)])

    return types.void(array, types.uint64), emit
