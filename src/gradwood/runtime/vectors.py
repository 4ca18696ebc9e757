"""What kernels need beyond Numba: scratch on the stack, and vectors in portable LLVM IR."""

from typing import Any

from numba import types
from numba.extending import intrinsic
from numba.np.arrayobj import make_array, populate_array


@intrinsic(prefer_literal=True)
def stack_array(typing: Any, size: Any, dtype: Any) -> Any:
    """Return an uninitialised array of a constant size that lives until the kernel returns."""
    array_type = types.Array(dtype.instance_type, 1, "C")

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        element = context.get_data_type(array_type.dtype)
        step = context.get_constant(types.intp, context.get_abi_sizeof(element))
        with builder.goto_entry_block():
            data = builder.alloca(element, size.literal_value)
        array = make_array(array_type)(context, builder)
        shape = [context.get_constant(types.intp, size.literal_value)]
        populate_array(array, data, shape, [step], step, meminfo=None)
        return array._getvalue()

    return array_type(size, dtype), generate
