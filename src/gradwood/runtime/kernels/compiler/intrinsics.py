"""Scalar and memory operations that Numba lacks, in LLVM IR."""

import os
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

# Callers don't pass the typing context, which Numba's annotations fail to say.
intrinsic: Any = extending.intrinsic

_INT32, _INT64, _FLOAT64 = ir.IntType(32), ir.IntType(64), ir.DoubleType()

# Between 2**52 and 2**53 a float64's low bits count in ones. Adding this number therefore converts
# to and from int64 in two vector instructions, where AVX2 has no conversion of its own.
_SHIFT, _SHIFT_BITS = _FLOAT64(1.5 * 2.0**52), _INT64(0x4338000000000000)


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Emit a call to a function of LLVM or of the C library."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _unary(signature: Any) -> Callable[[Callable[[Any, Any], Any]], Any]:
    """Make an intrinsic of one scalar from `emit(builder, value)`."""

    def decorate(emit: Callable[[Any, Any], Any]) -> Any:
        def typing(_: Any, value: Any) -> Any:
            return signature, lambda context, builder, _, arguments: emit(builder, *arguments)

        return intrinsic(typing)

    return decorate


@_unary(types.int64(types.float64))
def round_to_integer(builder: Any, value: Any) -> Any:
    """Round a float64 below 2**51 in size to the nearest int64."""
    return builder.sub(builder.bitcast(builder.fadd(value, _SHIFT), _INT64), _SHIFT_BITS)


@_unary(types.float64(types.int64))
def to_float(builder: Any, value: Any) -> Any:
    """Convert an int64 below 2**51 in size to float64."""
    return builder.fsub(builder.bitcast(builder.add(value, _SHIFT_BITS), _FLOAT64), _SHIFT)


@_unary(types.int64(types.float64))
def bits_of(builder: Any, value: Any) -> Any:
    """Return a float64's bits as an int64. Floats that are not negative sort as their bits do."""
    return builder.bitcast(value, _INT64)


@_unary(types.float32(types.uint64))
def low_float(builder: Any, word: Any) -> Any:
    """Return the float32 in the low half of a uint64."""
    return builder.bitcast(builder.trunc(word, _INT32), ir.FloatType())


@intrinsic
def choose(typing: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """Choose between scalars without a branch, which LLVM would otherwise often prefer."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        chosen = builder.select(*arguments)
        chosen.set_metadata("unpredictable", builder.module.add_metadata([]))
        return chosen

    return if_false(types.boolean, if_false, if_false), emit


def _view(context: Any, builder: Any, kind: Any, data: Any, size: Any) -> Any:
    """Emit a contiguous array of one dimension over `data`."""
    step = _INT64(context.get_abi_sizeof(context.get_data_type(kind.dtype)))
    view = context.make_array(kind)(context, builder)
    context.populate_array(
        view, data=data, shape=[size], strides=[step], itemsize=step, meminfo=None
    )
    return view._getvalue()


@intrinsic(prefer_literal=True)
def stack_array(typing: Any, size: Any, dtype: Any) -> Any:
    """Return an uninitialised array of a constant size that lives until the kernel returns."""
    kind = types.Array(dtype.instance_type, 1, "C")

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        with builder.goto_entry_block():
            data = builder.alloca(context.get_data_type(kind.dtype), size.literal_value)
        return _view(context, builder, kind, data, _INT64(size.literal_value))

    return kind(size, dtype), emit


@intrinsic
def flat(typing: Any, array: Any) -> Any:
    """View a C-ordered array in one dimension, where the compiler knows every stride."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        fields = context.make_array(array)(context, builder, arguments[0])
        return _view(context, builder, signature.return_type, fields.data, fields.nitems)

    return (array.copy(ndim=1)(array), emit) if array.layout == "C" else None


@intrinsic
def pointer_to(typing: Any, address: Any, like: Any) -> Any:
    """Read an integer as a pointer to elements of the type that the array `like` has."""
    pointer = types.CPointer(like.dtype)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(address, like), emit


@intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Start fetching array[index] into the cache. Any index is safe."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), ir.IntType(8).as_pointer())
        call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _INT32(0), _INT32(3), _INT32(1))

    return types.void(array, types.uint64), emit


@intrinsic(prefer_literal=True)
def atomic_update(typing: Any, operation: Any, array: Any, value: Any) -> Any:
    """Apply an atomicrmw operation, such as "add", to an int64 array[0]. Return its old value."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[1]).data
        return builder.atomic_rmw(operation.literal_value, data, arguments[2], "acq_rel")

    return types.int64(operation, array, types.int64), emit


@intrinsic
def atomic_load(typing: Any, array: Any) -> Any:
    """Return an int64 array[0], with acquire ordering."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        return builder.load_atomic(data, "acquire", 8, typ=_INT64)

    return types.int64(array), emit


@intrinsic
def yield_thread(typing: Any) -> Any:
    name = "SwitchToThread" if os.name == "nt" else "sched_yield"
    return types.int32(), lambda context, builder, *_: call(builder, name, _INT32)
