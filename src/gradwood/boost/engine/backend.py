"""The one place that chooses between the CPU and CUDA."""

from collections.abc import Callable
from typing import NamedTuple

from gradwood.boost.engine.boosters import TreeBooster
from gradwood.boost.engine.predict import predict
from gradwood.boost.params.resolved import Configuration
from gradwood.runtime.arrays import Array
from gradwood.trees.cuda import require_gpu


class Backend(NamedTuple):
    tree_booster: type[TreeBooster]
    predict: Callable[..., Array]


_CPU = Backend(TreeBooster, predict)


def backend_for(configuration: Configuration) -> Backend:
    if not configuration.on_gpu:
        return _CPU
    require_gpu()
    from gradwood.boost.engine import cuda

    return Backend(cuda.DeviceBooster, cuda.predict)
