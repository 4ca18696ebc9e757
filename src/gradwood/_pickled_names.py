"""Where to find the classes that a release's pickles name. A pickle stores each class's module."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

#: A module that a pickle may name, and where its classes are now. Both are under `gradwood`.
_MOVED = {
    "boost.binning": "boost.data.bin_cache",
    "boost.categories": "boost.data.categories",
    "boost.configuration": "boost.params.resolved",
    "boost.dataset": "boost.data.dataset",
    "boost.dmatrix": "boost.data.dmatrix",
    "boost.dump": "boost.formats.xgboost.dump",
    "boost.features": "boost.data.convert",
    "boost.prediction": "boost.engine.predict",
    "debug.blame": "debug.record.blame",
    "debug.conditions": "debug.record.conditions",
    "debug.entries": "debug.record.entries",
    "debug.log": "debug.record.log",
    "debug.recorder": "debug.record.recorder",
    "loop.checkpoint": "loop",
    "loop.loggers": "loop",
    "loop.progress": "loop",
    "loop.schedule": "loop",
    "loop.stopping": "loop",
    "loop.watch": "loop.callbacks.monitor",
    "nets.batch": "nets",
    "nets.gradients": "nets.step.gradients",
    "nets.soundness": "debug.steps.finite_check",
    "nets.step.finite_check": "debug.steps.finite_check",
    "nets.updater": "nets.step.updater",
    "nets.weights": "nets.state.weights",
    "nets.window": "nets.step.accumulation",
    "runtime.sparse": "matrix.sparse",
    "trees.matrix": "matrix.forms",
    "xgb._batches": "xgb._core.batches",
    "xgb._folds": "xgb._training.folds",
    "xgb._matrices": "xgb._core.matrices",
}
#: In such a module, a name that a pickle may hold, and what it is called now.
_RENAMED = {"whole": "to_host", "Context": "ComputeContext", "Baseline": "NonFiniteCounts"}


class _MovedModules:
    """An import hook. It comes last, so it sees only the names that no file has."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        is_moved = name.startswith("gradwood.") and name.removeprefix("gradwood.") in _MOVED
        return ModuleSpec(name, self) if is_moved else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__.removeprefix("gradwood.")
        home = vars(import_module("gradwood." + _MOVED[name]))
        renamed = {old: home[new] for old, new in _RENAMED.items() if new in home}
        vars(module).update(home | renamed | vars(module))


def install() -> None:
    sys.meta_path.append(_MovedModules())
