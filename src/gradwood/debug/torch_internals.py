"""Every private name of PyTorch that the debugger uses."""

import sys
from operator import attrgetter, methodcaller

import torch
from torch.utils import _python_dispatch

DispatchMode = _python_dispatch.TorchDispatchMode
OpOverload = torch._ops.OpOverload
AccumulateGrad = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
PYTHON_KEY = torch._C.DispatchKey.Python

no_dispatch = torch._C._DisableTorchDispatch
no_functorch = torch._C._DisableFuncTorch
no_torch_function = torch._C.DisableTorchFunction
function_modes = torch.overrides._get_current_function_mode_stack
count_dispatch_modes = torch._C._len_torch_dispatch_stack

current_node = torch._C._current_autograd_node
next_node_number = torch._C._autograd._get_sequence_nr
node_number = methodcaller("_sequence_nr")

dispatch_keys = torch._C._dispatch_keys
has_storage = torch._C._has_storage
is_functorch_wrapper = torch._C._functorch.is_functorch_wrapped_tensor
functorch_unwrap = torch._C._functorch.get_unwrapped
is_view = torch.Tensor._is_view
is_zero_tensor = torch.Tensor._is_zerotensor
sparse_values = torch.Tensor._values


def has_compiled() -> bool:
    """Say whether torch.compile has built a graph in this process."""
    utils = sys.modules.get("torch._dynamo.utils")
    return utils is not None and utils.counters["stats"]["unique_graphs"] > 0


#: An OpOverload's C++ function, which saves a Python call.
raw_operator = attrgetter("_op")
SCHEMA = "_schema"  # an attribute of an OpOverload
MODULE_CALL = "_call_impl"  # the method of Module that calls `forward`
APPLY_CLIPPING = "_clip_grads_with_norm_"  # what clip_grad_norm_ calls once it has the norm
RUN_BACKWARD = "_engine_run_backward"  # the function of torch.autograd behind backward() and grad()
