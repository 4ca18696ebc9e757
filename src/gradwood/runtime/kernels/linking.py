"""Loads a kernel's object code into this process, as a function that Python can call."""

import ctypes
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

ENTRY_POINT = "gradwood_entry_point"
_METH_VARARGS = 1


class ObjectCode(NamedTuple):
    content: bytes
    imports: list[str]  # the functions of Python and of the C library that it calls


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.POINTER(_MethodDef), ctypes.py_object, ctypes.py_object
)(("PyCFunction_NewEx", ctypes.pythonapi))
_keep_forever = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))


class Linked:
    """Machine code in memory. It is never freed, since a thread may be in it as Python exits."""

    def __init__(self, name: str, code: ObjectCode) -> None:
        from llvmlite import binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        # LLVM would end the process.
        if missing := [symbol for symbol in code.imports if not llvm.address_of_symbol(symbol)]:
            raise ImportError(f"The kernel {name} needs {', '.join(missing)}, which Python lacks.")
        engine.add_object_file(llvm.ObjectFileRef.from_data(code.content))
        engine.finalize_object()
        address = engine.get_function_address(ENTRY_POINT)
        self._definition = _MethodDef(name.encode(), address, _METH_VARARGS, None)
        engine.detach()
        _keep_forever(self._definition)  # a function reads it even as it is destroyed

    def function(self, expected: list[Any], fallback: Callable[..., Any]) -> Callable[..., Any]:
        """Return a function that runs the code on arguments as expected, or else `fallback`."""
        return _new_function(self._definition, (fallback, _raise_error, *expected), None)


def _raise_error(address: int, size: int) -> NoReturn:
    """Raise the exception that Numba stored among the kernel's constants."""
    kind, arguments, _ = pickle.loads(ctypes.string_at(address, size))
    raise kind(*arguments)
