"""The function through which Python calls a kernel, in LLVM IR.

It uses only Python's stable ABI and the fields of a NumPy array, so the machine code needs neither
Numba nor the Python that compiled it. It is a METH_VARARGS function whose `self` is the tuple
(fallback, raise_error, *Signature.expected). It passes arguments that don't fit to `fallback`.
"""

from itertools import count
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils

from gradwood.runtime.kernels.compiler.intrinsics import call
from gradwood.runtime.kernels.linking import ENTRY_POINT

types: Any = numba.types  # their annotations leave out attributes

_INT, _WORD, _DOUBLE = ir.IntType(32), ir.IntType(64), ir.DoubleType()
_OBJECT = ir.IntType(8).as_pointer()
_WORDS = _WORD.as_pointer()

# A PyObject's header ends with its class. An array's fields follow, as in NumPy's ndarraytypes.h.
_HEADER = ir.ArrayType(_WORD, object.__basicsize__ // 8 - 1), _OBJECT
_ARRAY = ir.LiteralStructType([*_HEADER, _OBJECT, _INT, _WORDS, _WORDS, _OBJECT, _OBJECT, _INT])
_CLASS, _DATA, _NDIM, _SHAPE, _STRIDES, _BASE, _DTYPE, _FLAGS = range(1, 9)
_C_ORDER, _F_ORDER, _WRITABLE = 0x1, 0x2, 0x400
#: For each of Numba's layouts, the flags that decide it and their values.
_LAYOUTS = {
    "C": (_C_ORDER, _C_ORDER),
    "F": (_C_ORDER | _F_ORDER, _F_ORDER),
    "A": (_C_ORDER | _F_ORDER, 0),
}
_EQUAL = _INT(2)  # Py_EQ
_FALLBACK, _RAISE_ERROR, _EXPECTED = range(3)


def emit_entry_point(context: Any, module: Any, descriptor: Any) -> None:
    """Add the entry point of the function that Numba's `descriptor` describes."""
    function = ir.Function(module, ir.FunctionType(_OBJECT, [_OBJECT, _OBJECT]), ENTRY_POINT)
    builder = ir.IRBuilder(function.append_basic_block())
    constants, arguments = function.args
    mismatch = function.append_basic_block("mismatch")
    with builder.goto_block(mismatch):
        fallback = _item(builder, constants, _FALLBACK)
        builder.ret(call(builder, "PyObject_CallObject", _OBJECT, fallback, arguments))

    values = _Unpacker(context, builder, constants, mismatch).items(arguments, descriptor.argtypes)
    overflow = call(builder, "PyErr_Occurred", _OBJECT)
    with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, overflow)):
        builder.ret(_OBJECT(None))

    thread = call(builder, "PyEval_SaveThread", _OBJECT)
    kernel = context.declare_function(module, descriptor)
    status, result = context.call_conv.call_function(
        builder, kernel, descriptor.restype, descriptor.argtypes, values
    )
    call(builder, "PyEval_RestoreThread", ir.VoidType(), thread)

    with cgutils.if_unlikely(builder, status.is_user_exc):
        exception = builder.load(status.excinfoptr)  # begins with a pickle's address and size
        where = [builder.extract_value(exception, field) for field in range(2)]
        packed = _build_value(context, builder, "Ki", where)
        raise_error = _item(builder, constants, _RAISE_ERROR)
        call(builder, "PyObject_CallObject", _OBJECT, raise_error, packed)
        call(builder, "Py_DecRef", ir.VoidType(), packed)
        builder.ret(_OBJECT(None))
    with cgutils.if_unlikely(builder, status.is_error):
        builder.ret(_OBJECT(None))
    builder.ret(_to_python(context, builder, descriptor.restype, result))


class _Unpacker:
    """Checks Python objects and reads them, in the order in which `Signature` lists them."""

    def __init__(self, context: Any, builder: Any, constants: Any, mismatch: Any) -> None:
        self._context, self._builder = context, builder
        self._constants, self._mismatch = constants, mismatch
        self._positions = count(_EXPECTED)

    def items(self, value: Any, kinds: Any) -> list[Any]:
        builder = self._builder
        self._require(call(builder, "PyTuple_Size", _WORD, value), len(kinds))
        return [self._read(_item(builder, value, at), kind) for at, kind in enumerate(kinds)]

    def _read(self, value: Any, kind: Any) -> Any:
        context, builder = self._context, self._builder
        found = self._field(value, _CLASS)
        self._require(call(builder, "PySet_Contains", _INT, self._expected(), found), 1)
        if isinstance(kind, types.Array):
            return self._array(value, kind)
        if isinstance(kind, types.BaseTuple):
            return context.make_tuple(builder, kind, self.items(value, kind))
        if isinstance(kind, types.Boolean):
            name, result, wide = "PyObject_IsTrue", _INT, types.int32
        elif isinstance(kind, types.Float):
            name, result, wide = "PyFloat_AsDouble", _DOUBLE, types.float64
        elif kind.signed:
            name, result, wide = "PyLong_AsLongLong", _WORD, types.int64
        else:
            name, result, wide = "PyLong_AsUnsignedLongLongMask", _WORD, types.uint64
        return context.cast(builder, call(builder, name, result, value), wide, kind)

    def _array(self, value: Any, kind: Any) -> Any:
        context, builder = self._context, self._builder
        mask, flags = (each | _WRITABLE * kind.mutable for each in _LAYOUTS[kind.layout])
        self._require(builder.and_(self._field(value, _FLAGS), _INT(mask)), flags)
        self._require(self._field(value, _NDIM), kind.ndim)
        dtypes = self._field(value, _DTYPE), self._expected()
        self._require(call(builder, "PyObject_RichCompareBool", _INT, *dtypes, _EQUAL), 1)

        def per_axis(field: int) -> list[Any]:
            start = self._field(value, field)
            return [builder.load(builder.gep(start, [_WORD(axis)])) for axis in range(kind.ndim)]

        array = context.make_array(kind)(context, builder)
        context.populate_array(
            array,
            data=builder.bitcast(self._field(value, _DATA), array.data.type),
            shape=per_axis(_SHAPE),
            strides=per_axis(_STRIDES),
            itemsize=_WORD(context.get_abi_sizeof(context.get_data_type(kind.dtype))),
            meminfo=None,
        )
        return array._getvalue()

    def _expected(self) -> Any:
        return _item(self._builder, self._constants, next(self._positions))

    def _field(self, value: Any, field: int) -> Any:
        fields = self._builder.bitcast(value, _ARRAY.as_pointer())
        return self._builder.load(self._builder.gep(fields, [_INT(0), _INT(field)]))

    def _require(self, found: Any, wanted: int) -> None:
        builder = self._builder
        fits = builder.append_basic_block()
        builder.cbranch(builder.icmp_signed("==", found, found.type(wanted)), fits, self._mismatch)
        builder.position_at_end(fits)


def _to_python(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    kind = types.unliteral(kind)
    if isinstance(kind, types.NoneType):
        return _build_value(context, builder, "", [])
    if isinstance(kind, types.Boolean):
        return call(builder, "PyBool_FromLong", _OBJECT, builder.zext(value, _WORD))
    if isinstance(kind, types.Float):
        wide = context.cast(builder, value, kind, types.float64)
        return _build_value(context, builder, "d", [wide])
    if isinstance(kind, types.Integer):
        wide = context.cast(builder, value, kind, types.int64)
        return _build_value(context, builder, "L" if kind.signed else "K", [wide])
    if isinstance(kind, types.BaseAnonymousTuple):
        parts = zip(kind, cgutils.unpack_tuple(builder, value, len(kind)), strict=True)
        items = [_to_python(context, builder, *part) for part in parts]
        return _build_value(context, builder, f"({'N' * len(items)})", items)
    raise TypeError(f"A kernel returns numbers, not {kind}. Write to an argument instead.")


def _build_value(context: Any, builder: Any, form: str, values: list[Any]) -> Any:
    kind = ir.FunctionType(_OBJECT, [_OBJECT], var_arg=True)
    function = cgutils.get_or_insert_function(builder.module, kind, "Py_BuildValue")
    return builder.call(function, [context.insert_const_string(builder.module, form), *values])


def _item(builder: Any, items: Any, index: int) -> Any:
    return call(builder, "PyTuple_GetItem", _OBJECT, items, _WORD(index))
