"""Machine operations that growth needs and Numba does not offer."""

from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_INT32, _INT64, _FLOAT64 = ir.IntType(32), ir.IntType(64), ir.DoubleType()
_PAIR = ir.VectorType(_INT64, 2)

# Between 2**52 and 2**53 a float64's low bits count in ones. Adding this number therefore converts
# to and from int64 in two vector instructions, where AVX2 has no conversion of its own.
_SHIFT, _SHIFT_BITS = _FLOAT64(1.5 * 2.0**52), _INT64(0x4338000000000000)


def _round_to_integer(_: Any, value: Any) -> Any:
    """Round a float64 below 2**51 in size to the nearest int64."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.sub(builder.bitcast(builder.fadd(arguments[0], _SHIFT), _INT64), _SHIFT_BITS)

    return types.int64(types.float64), emit


def _to_float(_: Any, value: Any) -> Any:
    """Convert an int64 below 2**51 in size to float64."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        shifted = builder.bitcast(builder.add(arguments[0], _SHIFT_BITS), _FLOAT64)
        return builder.fsub(shifted, _SHIFT)

    return types.float64(types.int64), emit


def _bits_of(_: Any, value: Any) -> Any:
    """Return a float64's bits as an int64. Floats that are not negative sort as their bits do."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], _INT64)

    return types.int64(types.float64), emit


def _low_float(_: Any, word: Any) -> Any:
    """Return the float32 in the low half of a uint64."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(builder.trunc(arguments[0], _INT32), ir.FloatType())

    return types.float32(types.uint64), emit


def _address(context: Any, builder: Any, kind: Any, value: Any, *offsets: Any) -> Any:
    """Return the address of array[sum(offsets)], where a 2-D array holds pairs."""
    array = context.make_array(kind)(context, builder, value)
    if context.enable_boundscheck:
        size = builder.extract_value(array.shape, 0)
        cgutils.do_boundscheck(context, builder, reduce(builder.add, offsets), size, 0)
    address = array.data if kind.ndim == 1 else builder.bitcast(array.data, _PAIR.as_pointer())
    for offset in offsets:
        address = builder.gep(address, [offset], inbounds=True)
    return address


def _flat(_: Any, array: Any) -> Any:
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


def _copy_four(_: Any, source: Any, start: Any, target: Any, at: Any) -> Any:
    """target[at : at + 4] = source[start : start + 4] for 64-bit words, as one move."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        places = []
        for kind, (array, index) in ((source, arguments[:2]), (target, arguments[2:])):
            _address(context, builder, kind, array, index, _INT64(3))
            address = _address(context, builder, kind, array, index)
            places.append(builder.bitcast(address, ir.VectorType(_INT64, 4).as_pointer()))
        builder.store(builder.load(places[0], align=8), places[1], align=8)

    return types.void(source, types.uint64, target, types.uint64), emit


def _load_pair(_: Any, pairs: Any, index: Any) -> Any:
    """Return pairs[index]: one int64 from packed pairs (n,), or two from wide ones (n, 2)."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pair = builder.load(_address(context, builder, pairs, *arguments), align=8)
        if pairs.ndim == 1:
            return pair
        halves = [builder.extract_element(pair, _INT32(half)) for half in range(2)]
        return cgutils.pack_array(builder, halves)

    result = types.int64 if pairs.ndim == 1 else types.UniTuple(types.int64, 2)
    return result(pairs, types.uint64), emit


def _add_pair(_: Any, sums: Any, start: Any, index: Any, pair: Any) -> Any:
    """Add what `load_pair` returned to sums[start + index], in one memory update."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, value = _address(context, builder, sums, *arguments[:3]), arguments[3]
        if sums.ndim == 2:
            value = ir.Constant(_PAIR, None)
            for half, item in enumerate(cgutils.unpack_tuple(builder, arguments[3])):
                value = builder.insert_element(value, item, _INT32(half))
        builder.store(builder.add(builder.load(address, align=8), value), address, align=8)

    return types.void(sums, types.uint64, types.uint64, pair), emit


def _prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start fetching array[index] into the cache. Any index is safe."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        byte = ir.IntType(8).as_pointer()
        kind = ir.FunctionType(ir.VoidType(), [byte, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        data = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), byte)
        builder.call(function, [address, _INT32(0), _INT32(3), _INT32(1)])

    return types.void(array, types.uint64), emit


round_to_integer: Any = intrinsic(_round_to_integer)
to_float: Any = intrinsic(_to_float)
bits_of: Any = intrinsic(_bits_of)
low_float: Any = intrinsic(_low_float)
flat: Any = intrinsic(_flat)
copy_four: Any = intrinsic(_copy_four)
load_pair: Any = intrinsic(_load_pair)
add_pair: Any = intrinsic(_add_pair)
prefetch: Any = intrinsic(_prefetch)
