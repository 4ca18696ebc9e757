"""Run a script or a module against a mock driver, on x86-64 Linux with a C compiler.

    python emulated.py benchmarks/gpu.py --checks-only --scale 0.1
    python emulated.py -m pytest tests/cuda/device_cases.py

The simulator runs kernels as Python and has arrays of its own. Here all of numba-cuda is real, and
so are the types, the sizes of blocks and the launches. Only the last step differs: the LLVM code
that would become PTX runs on this CPU.
"""

import ctypes
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import llvmlite.binding as llvm


def load_driver():
    """Whatever later asks for libcuda by either of its names gets what is loaded already."""
    source, loaded = Path(__file__).with_name("mock_driver.c"), []
    with tempfile.TemporaryDirectory() as folder:
        for name in ("libcuda.so.1", "libcuda.so"):
            options = ["-O1", "-shared", "-fPIC", f"-Wl,-Bsymbolic,-soname,{name}"]
            subprocess.run(["cc", *options, source, "-o", Path(folder, name)], check=True)
            loaded.append(ctypes.CDLL(str(Path(folder, name))))
    return loaded[0]


def for_this_cpu(text):
    text = re.sub(r"llvm\.nvvm\.read\.ptx\.sreg\.(\w+)\.x", r"mock_\1", text)
    text = text.replace("llvm.nvvm.barrier0", "mock_barrier").replace("llvm.nvvm.", "unused_")
    return llvm.parse_assembly(re.sub(r'(?m)^(target |!nvvm|!llvm|@"?llvm\.used).*', "", text))


def entry_point(name, kinds):
    """Return a function that takes a kernel's arguments as the driver does, by pointers."""
    loads = "".join(
        f"%at{i} = getelementptr ptr, ptr %given, i64 {i}\n%to{i} = load ptr, ptr %at{i}\n"
        f"%value{i} = load {kind}, ptr %to{i}\n"
        for i, kind in enumerate(kinds)
    )
    values = ", ".join(f"{kind} %value{i}" for i, kind in enumerate(kinds))
    return llvm.parse_assembly(
        f'declare void @"{name}"({", ".join(kinds)})\n'
        f'define void @start(ptr %given) {{\n{loads}call void @"{name}"({values})\nret void\n}}'
    )


def register(driver, kernel):
    """Give the driver a kernel's code, and return what keeps that code alive."""
    module, *parts = map(for_this_cpu, kernel.library.llvm_strs)
    kinds = [str(argument.type) for argument in module.get_function(kernel.entry_name).arguments]
    for part in (*parts, entry_point(kernel.entry_name, kinds)):
        module.link_in(part)
    needed = [function.name for function in module.functions if function.is_declaration]
    for name in needed:
        if name.startswith("__nv_"):
            function = getattr(ctypes.CDLL("libm.so.6"), name.removeprefix("__nv_"))
        elif not name.startswith("llvm."):
            function = getattr(
                driver, "mock_other_axis" if name.startswith("unused_read") else name
            )
        else:
            continue
        llvm.add_symbol(name, ctypes.cast(function, ctypes.c_void_p).value)
    module.triple = llvm.get_default_triple()
    machine = llvm.Target.from_default_triple().create_target_machine(opt=0, jit=True)
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    start = ctypes.c_void_p(engine.get_function_address("start"))
    driver.mock_register(kernel.entry_name.encode(), start, "mock_barrier" in needed)
    return engine


def install():
    driver = load_driver()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    from numba.cuda.dispatcher import _Kernel

    bind = _Kernel.bind

    def register_and_bind(kernel):
        kernel.engine = register(driver, kernel)
        bind(kernel)

    _Kernel.bind = register_and_bind


if __name__ == "__main__":
    install()
    as_module = sys.argv[1] == "-m"
    del sys.argv[: 1 + as_module]
    (runpy.run_module if as_module else runpy.run_path)(sys.argv[0], run_name="__main__")
