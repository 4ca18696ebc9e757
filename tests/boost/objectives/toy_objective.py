"""A Poisson loss whose labels are divided by a parameter. Run, it registers and uses the entry."""

import json

import numpy as np

from gradwood.boost.objectives.base import in_block
from gradwood.boost.objectives.links import LOG
from gradwood.boost.objectives.pointwise import Pointwise
from gradwood.boost.objectives.table import OBJECTIVES
from gradwood.boost.param_types import POSITIVE, Parameter
from gradwood.runtime.kernels.exp_log import exp32
from gradwood.runtime.kernels.jit import inline


@inline
def scaled_poisson(margin, label, exposure, _):
    return exp32(margin) - label / exposure, exp32(margin)


EXPOSURE = in_block("toy_param", Parameter("toy_exposure", 1.0, POSITIVE, "Divides the labels."))

if __name__ == "__main__":
    OBJECTIVES["count:toy"] = Pointwise(scaled_poisson, "rmse", LOG, parameters=EXPOSURE)

    import gradwood as gw
    from gradwood.boost.formats.table import decode_model
    from gradwood.boost.predictor import Predictor

    x = np.float32([[0], [1]] * 20)
    learner, loaded = gw.Learner({"objective": "count:toy", "toy_exposure": 4}), gw.Learner()
    learner.train(gw.DMatrix(x, 8 + 4 * x[:, 0]), 60)
    loaded.load_model(learner.save_raw())
    predictor = Predictor(decode_model(learner.save_raw()))
    report = {
        "saved": json.loads(learner.save_raw("json"))["learner"]["objective"],
        "loaded": loaded.parameters["toy_exposure"],
        "link": predictor.objective.link_name,
        "outputs": predictor.outputs(x[:2]).ravel().tolist(),
    }
    print(json.dumps(report))
