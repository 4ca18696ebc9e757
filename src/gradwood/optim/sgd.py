"""The optimizer: names, groups, checks and state."""

import math
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import asdict, dataclass, fields
from functools import cache, cached_property
from importlib import import_module
from itertools import compress, zip_longest
from numbers import Real
from typing import Any

from gradwood.loop.torch_internals import STEP_HOOKS
from gradwood.optim import arrays
from gradwood.optim.options import SGDOptions, SGDParamGroup, SGDParamState
from gradwood.optim.update import Factors, MemoryLayout, fused_step
from gradwood.runtime.errors import GradwoodError, suggest

_OPTIONS = tuple(field.name for field in fields(SGDOptions))
_TORCH_ONLY = ("maximize", "foreach", "differentiable", "fused")
_DEFAULTS = {field.name: field.default for field in fields(SGDOptions) if field.name != "lr"}


@dataclass
class _Job:
    """Checked parameters that are updated together: in one fused pass, if they have a layout."""

    names: list[str]
    parameters: list[Any]
    gradients: list[Any]
    buffers: list[Any]  # empty without momentum
    firsts: list[bool]
    backend: Any

    def __post_init__(self) -> None:
        others = (self.gradients, self.buffers) if self.buffers else (self.gradients,)
        self.layout: MemoryLayout | None = self.backend.memory_layout(self.parameters, *others)


class SGD:
    """Stochastic gradient descent, in place, for NumPy arrays and PyTorch tensors.

    `named_parameters` is a mapping, (name, parameter) pairs, bare parameters (named param_0, ...),
    or a list of groups: `SGDParamGroup`s, or dicts of "params" and options as PyTorch takes them.
    Options are an `SGDOptions`, keywords, or both.
    """

    def __init__(
        self, named_parameters: Any, options: SGDOptions | float | None = None, **keywords: Any
    ) -> None:
        # All but the rate are filled in: OneCycleLR looks here to see whether there is momentum.
        self.defaults = _merged(_DEFAULTS, options, keywords)
        self.param_groups: list[dict[str, Any]] = []
        self.state: dict[str, SGDParamState] = {}
        self._parameters: dict[str, Any] = {}
        self._holds_tensors = False
        entries = _entries(named_parameters)
        if entries and all(isinstance(entry, SGDParamGroup | dict) for entry in entries):
            for group in entries:
                self.add_param_group(group)
        else:
            self.add_param_group(SGDParamGroup(entries))

    def add_param_group(self, group: SGDParamGroup | dict[str, Any]) -> None:
        """Add parameters, with the group's options or else the optimizer's."""
        if isinstance(group, SGDParamGroup):
            members, options = group.named_parameters, _merged(self.defaults, group.options, {})
        else:
            keywords = dict(group)
            members, options = keywords.pop("params", ()), _merged(self.defaults, None, keywords)
        if "lr" not in options:
            raise GradwoodError("SGD needs a learning rate: pass SGDOptions(lr) or lr=.")
        named = dict(self._checked(_entries(members)))
        if not self._parameters and named and _is_tensor(next(iter(named.values()))):
            self._holds_tensors = True
            if type(self) is SGD:
                self.__class__ = _torch_optimizer()
        self._parameters |= named
        self.param_groups.append({"params": [*named.values()], "param_names": [*named], **options})

    def _checked(self, entries: list[Any]) -> Iterator[tuple[str, Any]]:
        seen = {id(parameter): name for name, parameter in self._parameters.items()}
        names = set(self._parameters)
        tensors = self._holds_tensors if names else None
        for entry in entries:
            is_pair = isinstance(entry, tuple | list) and len(entry) == 2
            name, parameter = entry if is_pair else (f"param_{len(names)}", entry)
            if tensors is None:
                tensors = _is_tensor(parameter)
            if _is_tensor(parameter) != tensors or not _backend(tensors).is_trainable(parameter):
                raise GradwoodError(
                    f"Parameter {name!r} can't be updated in place. Pass writable floating-point "
                    "parameters: all NumPy arrays, or all tensors."
                )
            if name in names or id(parameter) in seen:
                other = seen.get(id(parameter), name)
                raise GradwoodError(f"Parameter {name!r} repeats {other!r}. Pass each one once.")
            names.add(name)
            seen[id(parameter)] = name
            yield name, parameter

    def step(self, named_gradients: Any = None, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient: in `named_gradients`, or else in `.grad`.

        A `closure`, which may also come first, computes the gradients. Its result is returned.
        """
        if callable(named_gradients) and closure is None:
            named_gradients, closure = None, named_gradients
        before, after = (vars(self).get(name, {}).values() for name in STEP_HOOKS)
        args, keywords = (self,), {"closure": closure}
        for hook in before:
            args, keywords = hook(self, args, keywords) or (args, keywords)
        loss = None
        if (closure := keywords.get("closure")) is not None:
            with import_module("torch").enable_grad() if self._holds_tensors else nullcontext():
                loss = closure()
        self._update(named_gradients)
        for hook in after:
            hook(self, args, keywords)
        return loss

    def _update(self, named_gradients: Any) -> None:
        backend = _backend(self._holds_tensors)
        gradients = None if named_gradients is None else self._by_name(named_gradients)
        planned = [
            (self._jobs(group, gradients, backend), _factors(group)) for group in self.param_groups
        ]
        threads = backend.fusing_threads()
        for jobs, factors in planned:  # all is checked by now
            for job in jobs:
                self._apply(job, factors, threads, backend)

    def _by_name(self, named_gradients: Any) -> dict[str, Any]:
        try:
            gradients = dict(named_gradients)
        except (TypeError, ValueError) as error:
            raise GradwoodError("step takes a mapping of names to gradients.") from error
        for name in gradients:
            self._require_known(name)
        return gradients

    def _require_known(self, name: str) -> None:
        if name not in self._parameters:
            hint = suggest(str(name), map(str, self._parameters))
            raise GradwoodError(f"The optimizer has no parameter named {name!r}.{hint}")

    def _jobs(
        self, group: dict[str, Any], by_name: dict[str, Any] | None, backend: Any
    ) -> list[_Job]:
        names, parameters = group["param_names"], group["params"]
        if by_name is None:
            gradients = list(map(backend.gradient_of, parameters))
        else:
            gradients = list(map(by_name.get, names))
        present = [gradient is not None for gradient in gradients]
        if not all(present):
            names, parameters, gradients = (
                list(compress(items, present)) for items in (names, parameters, gradients)
            )
        if not names:
            return []
        buffers, firsts = [], [False] * len(names)
        if group["momentum"]:
            buffers = [state and state.momentum_buffer for state in map(self.state.get, names)]
            firsts = [buffer is None for buffer in buffers]
            for index in compress(range(len(names)), firsts):
                buffers[index] = backend.new_buffer(parameters[index])
        fused = _Job(names, parameters, gradients, buffers, firsts, backend)
        if fused.layout:
            return [fused]
        jobs = []
        for index, (name, parameter) in enumerate(zip(names, parameters, strict=True)):
            gradient = _converted(gradients[index], parameter, "gradient", name, backend)
            momenta = []
            if buffers:
                momenta = [_converted(buffers[index], parameter, "momentum", name, backend)]
                if not firsts[index]:  # the buffer follows a parameter that has moved
                    self.state[name].momentum_buffer = momenta[0]
            jobs.append(_Job([name], [parameter], [gradient], momenta, [firsts[index]], backend))
        return jobs

    def _apply(self, job: _Job, factors: Factors, threads: int, backend: Any) -> None:
        for index in compress(range(len(job.names)), job.firsts):
            self.state[job.names[index]] = SGDParamState(job.buffers[index])
        if job.layout and threads:
            fused_step(job.layout, job.firsts, factors, threads)
            backend.mark_changed(job.parameters)
            return
        for parts in zip_longest(job.parameters, job.gradients, job.buffers, job.firsts):
            backend.step(*parts, factors)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear each tensor's `.grad`."""
        for parameter in self._parameters.values():
            if getattr(parameter, "grad", None) is None:
                continue
            if set_to_none:
                parameter.grad = None
            else:
                parameter.grad.detach_().zero_()

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the momentum buffers, by name, and of each group's options."""
        backend = _backend(self._holds_tensors)
        return {
            "state": {
                name: {"momentum_buffer": backend.copy(state.momentum_buffer)}
                for name, state in self.state.items()
                if state.momentum_buffer is not None
            },
            "param_groups": [
                {**group, "params": [*group["param_names"]], "param_names": [*group["param_names"]]}
                for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take a copy of our state or `torch.optim.SGD`'s. One that doesn't fit changes nothing."""
        if any(type(key) is int for group in state_dict["param_groups"] for key in group["params"]):
            state_dict = self._from_torch(state_dict)
        backend = _backend(self._holds_tensors)
        saved = [group.get("param_names") for group in state_dict["param_groups"]]
        if saved != [group["param_names"] for group in self.param_groups]:
            raise GradwoodError(
                "The state is of an optimizer with other parameter names or groups. "
                "Build this one as that one was built."
            )
        state = {}
        for name, entry in state_dict["state"].items():
            self._require_known(name)
            parameter = self._parameters[name]
            buffer = _converted(entry["momentum_buffer"], parameter, "momentum", name, backend)
            state[name] = SGDParamState(backend.new_buffer(parameter))  # laid out for fusing
            state[name].momentum_buffer[...] = buffer
        for group in state_dict["param_groups"]:
            _merged({}, None, {name: group[name] for name in _OPTIONS})
        self.state = state
        for group, loaded in zip(self.param_groups, state_dict["param_groups"], strict=True):
            group.update({key: loaded[key] for key in loaded.keys() - {"params", "param_names"}})

    def _from_torch(self, state_dict: Mapping[str, Any]) -> dict[str, Any]:
        """PyTorch numbers the parameters, and has names only if it was given them."""
        saved_groups = state_dict["param_groups"]
        if any(not {*_OPTIONS} <= group.keys() or group.get("maximize") for group in saved_groups):
            raise GradwoodError(
                "The state is not torch.optim.SGD's, or has maximize=True. Use that optimizer."
            )
        names: dict[int, str] = {}
        groups = []
        for saved, own in zip_longest(saved_groups, self.param_groups):
            if not saved or not own or len(saved["params"]) != len(own["params"]):
                raise GradwoodError(
                    "The state is of an optimizer with other groups or numbers of parameters. "
                    "Build this one as that one was built."
                )
            order = saved.get("param_names", ())
            order = order if sorted(order) == sorted(own["param_names"]) else own["param_names"]
            names |= dict(zip(saved["params"], order, strict=True))
            options = {key: value for key, value in saved.items() if key not in _TORCH_ONLY}
            groups.append(options | {"lr": float(saved["lr"]), "param_names": own["param_names"]})
        state = {
            names[index]: entry
            for index, entry in state_dict["state"].items()
            if entry.get("momentum_buffer") is not None
        }
        return {"state": state, "param_groups": groups}

    def __reduce__(self) -> tuple[Any, ...]:
        kept = {
            name: value for name, value in vars(self).items() if name not in ("step", *STEP_HOOKS)
        }
        return _rebuilt, (None if type(self).__module__ == __name__ else type(self), kept)


def _rebuilt(subclass: type | None, attributes: dict[str, Any]) -> SGD:
    optimizer: SGD = object.__new__(
        subclass or (_torch_optimizer() if attributes["_holds_tensors"] else SGD)
    )
    vars(optimizer).update(attributes)
    return optimizer


@cache
def _torch_optimizer() -> type[SGD]:
    """PyTorch's schedulers insist on its base class, which can't be named without importing it."""
    hooks: Any = {name: cached_property(lambda _: OrderedDict()) for name in STEP_HOOKS}
    bases = SGD, import_module("torch").optim.Optimizer
    return type("SGD", bases, {"__module__": __name__, **hooks})


@cache
def _backend(tensors: bool) -> Any:
    return import_module("gradwood.optim.tensors") if tensors else arrays


def _is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _entries(parameters: Any) -> list[Any]:
    if isinstance(parameters, Mapping):
        return list(parameters.items())
    if isinstance(parameters, SGDParamGroup) or hasattr(parameters, "shape"):
        return [parameters]
    if hasattr(parameters, "named_parameters"):
        return list(parameters.named_parameters())
    return list(parameters)


def _merged(defaults: dict[str, Any], options: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """Return the options that were given, later ones winning, after checking them."""
    if options is not None:
        given = asdict(options) if isinstance(options, SGDOptions) else {"lr": options}
        keywords = given | keywords
    for name, value in keywords.items():
        if name not in _OPTIONS:
            raise GradwoodError(f"SGD has no option {name!r}.{suggest(name, _OPTIONS)}")
        if name != "nesterov" and not (isinstance(value, Real) and 0 <= float(value) < math.inf):
            raise GradwoodError(f"SGD's {name} must be a finite number, 0 or more, not {value!r}.")
    return defaults | keywords


def _factors(group: dict[str, Any]) -> Factors:
    return (
        float(group["lr"]),
        float(group["momentum"]),
        1 - float(group["dampening"]),
        float(group["weight_decay"]),
        bool(group["nesterov"]),
    )


def _converted(values: Any, parameter: Any, role: str, name: str, backend: Any) -> Any:
    """Return values of the parameter's type and shape."""
    try:
        values = backend.cast_like(values, parameter)
    except (TypeError, ValueError) as error:
        raise GradwoodError(
            f"The {role} of {name!r} is not numbers of its kind: {error}"
        ) from error
    if values.shape != parameter.shape:
        raise GradwoodError(
            f"The {role} of {name!r} has shape {tuple(values.shape)}, but the parameter has "
            f"shape {tuple(parameter.shape)}."
        )
    return values
