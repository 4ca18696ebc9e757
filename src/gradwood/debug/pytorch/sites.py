"""Which line, module and phase an operation belongs to, in the backward pass too."""

import os
import sys
import threading
import weakref
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch

from gradwood.debug.record.blame import Phase
from gradwood.debug.record.frames import FRAMEWORK, INSTALLED, USER, owner_of
from gradwood.debug.record.scan import count_examples
from gradwood.debug.torch_internals import MODULE_CALL, RUN_BACKWARD, next_node_number, node_number

_MODULE, _ENGINE, _SCALER, _OPTIMIZER, _REPLAY = range(10, 15)
_LIBRARY = (FRAMEWORK, _OPTIMIZER)
_TORCH = Path(torch.__file__).parent
_ROLES = (
    (str(_TORCH / "nn" / "modules" / "module.py"), _MODULE),
    (str(_TORCH / "autograd" / "graph.py"), _ENGINE),
    (str(_TORCH / "amp" / "grad_scaler.py"), _SCALER),
    (str(_TORCH / "optim") + os.sep, _OPTIMIZER),
    (str(Path(__file__).parents[2] / "optim") + os.sep, _OPTIMIZER),
    (str(Path(__file__).parents[1] / "steps" / "replaying.py"), _REPLAY),
    (str(_TORCH) + os.sep, FRAMEWORK),
)
# Autograd nodes whose lines are remembered. A graph with more falls back on the backward() line.
_MAX_NODES = 1 << 19
_MAX_MODULES = 1 << 16


class Site(NamedTuple):
    filename: str | None
    lineno: int | None
    module: str | None
    phase: Phase
    forward_operation: str | None = None  # in the backward pass, what is being differentiated
    in_scaler: bool = False
    library: tuple[str, int] | None = None  # the innermost line of a package that the user's called


class Locator:
    """Walks the stack, and remembers the forward line of each autograd node."""

    def __init__(self) -> None:
        self._roles: dict[str, int] = {}
        self._nodes: dict[int, tuple[Site, str]] = {}
        self._paths: dict[int, tuple[weakref.ref[torch.nn.Module], str]] = {}
        self._roots: weakref.WeakValueDictionary[int, torch.nn.Module] = (
            weakref.WeakValueDictionary()
        )
        self._latest: tuple[FrameType, Site] | None = None
        self._outermost = 0  # the id of the frame that called the model: it must not be kept
        self.batch_size: int | None = None  # as that call's arguments suggest
        self.start()

    def start(self) -> None:
        """Node numbers are counted per thread: follow this one's from here on."""
        self._thread = threading.get_ident()
        self._numbered = next_node_number()

    def stop(self) -> None:
        self._latest = None

    def has_new_nodes(self) -> bool:
        return next_node_number() > self._numbered and threading.get_ident() == self._thread

    def locate(self, operation: str, node: Any, writes_view: bool = False) -> Site:
        """The site of the operation that is running. `node` is autograd's current one, or None."""
        # An operation's node takes its number before the operation reaches the tracer.
        differentiable = self.has_new_nodes()
        # An optimizer or a layer runs many operations from one frame, while the outer frames stay
        # put. A frame of the user's moves from line to line, and is not remembered.
        caller, latest = sys._getframe(1).f_back, self._latest
        if latest is not None and latest[0] is caller and node is None:
            site = latest[1]
        else:
            site, self._latest = self._walk(node, differentiable), None
            if node is None and caller and self._roles[caller.f_code.co_filename] in _LIBRARY:
                self._latest = (caller, site)
        if differentiable:
            # Writing to a view makes one more node afterwards, which runs in this one's place.
            end = next_node_number() + writes_view
            for number in range(self._numbered, end):
                self._nodes[number] = (site, site.forward_operation or operation)
            self._numbered = end
            if len(self._nodes) > _MAX_NODES:
                self._nodes = dict(islice(self._nodes.items(), _MAX_NODES // 2, None))
        return site

    def here(self) -> Site:
        return self._walk(None, False)

    def name_of(self, parameter: torch.Tensor) -> str | None:
        for root in list(self._roots.values()):
            for name, candidate in root.named_parameters():
                if candidate is parameter:
                    return name
        return None

    def buffers(self) -> Iterator[tuple[str, torch.Tensor]]:
        for root in list(self._roots.values()):
            yield from root.named_buffers()

    def _walk(self, node: Any, differentiable: bool) -> Site:
        roles = self._roles
        frame: FrameType | None = sys._getframe(2)
        user = installed = inner = outer = None
        optimizer = scaler = is_replay = False
        while frame is not None:
            code = frame.f_code
            role = roles.get(code.co_filename)
            if role is None:
                role = roles[code.co_filename] = _role_of(code.co_filename)
            if role == FRAMEWORK or (is_replay and role != USER):
                pass
            elif role == _REPLAY:  # a guard replays from within the optimizer's step
                is_replay = True
            elif role == _MODULE:
                if code.co_name == MODULE_CALL:
                    inner, outer = inner or frame, frame
            elif role == USER:
                user = user or frame
            elif role == INSTALLED:
                installed = installed or (None if user else frame)
            elif role == _ENGINE:
                if node is not None and code.co_name == RUN_BACKWARD:
                    break
            elif role == _SCALER:
                scaler = not optimizer
            else:
                optimizer = True
            frame = frame.f_back

        module = None if inner is None or outer is None else self._path(inner, outer)
        previous, self._outermost = self._outermost, id(outer)
        if outer is not None and self._outermost != previous:
            call = outer.f_locals
            if next(call["self"].parameters(), None) is not None:  # not a loss
                self.batch_size = count_examples((call.get("args"), call.get("kwargs")))
        if node is not None and user is None:
            # No hook, custom backward or recomputation is running: use the forward line.
            known = self._nodes.get(node_number(node))
            forward, operation = known or (self.here(), node.name())
            module = module or forward.module
            return Site(*forward[:2], module, "backward", operation, False, forward.library)
        phase: Phase = "forward"
        if node is not None:
            phase = "backward"
        elif optimizer and inner is None and not differentiable:  # a closure runs the model
            phase = "optimizer"
        line = user or installed
        if line is None:
            return Site(None, None, module, phase, None, scaler)
        library = (installed.f_code.co_filename, installed.f_lineno) if user and installed else None
        return Site(line.f_code.co_filename, line.f_lineno, module, phase, None, scaler, library)

    def _path(self, inner: FrameType, outer: FrameType) -> str:
        """A module's name within the outermost one that is running; that one goes by its class."""
        module = inner.f_locals["self"]
        known = self._paths.get(id(module))
        if known is not None and known[0]() is module:
            return known[1]
        root = outer.f_locals["self"]
        self._roots[id(root)] = root
        if root is not module:
            if len(self._paths) > _MAX_MODULES:
                self._paths.clear()
            for path, child in root.named_modules():
                if path:
                    self._paths[id(child)] = (weakref.ref(child), path)
            known = self._paths.get(id(module))
        return known[1] if known is not None and known[0]() is module else type(module).__name__


def _role_of(filename: str) -> int:
    for prefix, role in _ROLES:
        if filename.startswith(prefix):
            return role
    return owner_of(filename)
