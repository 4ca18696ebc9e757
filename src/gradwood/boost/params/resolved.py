"""Parameters as they were given, and everything that a round needs worked out from them once."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from gradwood.boost.model.model import BoostedModel
from gradwood.boost.model.tree_ensemble import TreeEnsemble
from gradwood.boost.objectives.base import Objective
from gradwood.boost.objectives.table import get_objective
from gradwood.boost.params.identity import as_texts, differences
from gradwood.boost.params.table import (
    PARAMETERS,
    SECTIONS,
    Arguments,
    as_pairs,
    parse_parameters,
    with_defaults,
)
from gradwood.metrics import Metric, get_metric
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.threads import thread_count
from gradwood.runtime.workers import Workers

#: What an objective or a metric may read. While these stay the same, so do those objects.
LOSS_PARAMETERS = (
    "objective",
    "num_class",
    "max_delta_step",
    *(parameter.name for parameter in (*SECTIONS["Objectives"], *SECTIONS["Ranking"])),
)
#: For a metric that has parameters, their block in a saved configuration, and their names.
METRIC_BLOCKS = {
    "aft-nloglik": ("aft_loss_param", ("aft_loss_distribution", "aft_loss_distribution_scale")),
    "expectile": ("expectile_loss_param", ("expectile_alpha",)),
    "mphe": ("pseudo_huber_param", ("huber_slope",)),
    "ndcg": ("lambdarank_param", ("ndcg_exp_gain",)),
    "quantile": ("quantile_loss_param", ("quantile_alpha",)),
}
READ_BY_METRICS = {"tweedie_variance_power"}.union(*(names for _, names in METRIC_BLOCKS.values()))


class ComputeContext(NamedTuple):
    """Where a learner computes, and the seed of its random draws."""

    device: str
    threads: int
    seed: int


class GivenParameters(NamedTuple):
    """What has been set: as it was written, and parsed under the main names."""

    written: dict[str, Any]
    parsed: dict[str, Any]

    def updated(self, arguments: Arguments) -> "GivenParameters":
        """Return these with more set. As in XGBoost, metrics add to those set before."""
        pairs = [(name, value) for name, value in as_pairs(arguments) if value is not None]
        parsed = parse_parameters(pairs, strict=False)
        kept = self.without(parsed)
        written = {**kept.written, **dict(pairs)}
        if "eval_metric" in parsed:
            metrics = (*self.parsed.get("eval_metric", ()), *parsed["eval_metric"])
            parsed["eval_metric"] = tuple(dict.fromkeys(metrics))
            if len(metrics) > 1:
                written["eval_metric"] = list(parsed["eval_metric"])
        return GivenParameters(written, {**kept.parsed, **parsed})

    def without(self, names: Iterable[str]) -> "GivenParameters":
        """Return these with the named ones unset."""
        removed = {spelling for name in names for spelling in (name, PARAMETERS[name].alias)}
        return GivenParameters(
            *({name: value for name, value in part.items() if name not in removed} for part in self)
        )

    def without_model(self, model: BoostedModel) -> "GivenParameters":
        """Return these without what `for_model` added for a model that is being replaced."""
        added = GivenParameters({}, {}).for_model(model).written
        texts = {name: str(value) for name, value in self.written.items()}
        return self.without(name for name in added if texts.get(name) == str(added[name]))

    def for_model(self, model: BoostedModel) -> "GivenParameters":
        """Return these with the parameters that a loaded model implies."""
        body, saved = model.body, model.objective_parameters
        implied = {name: text for name, text in saved.items() if name in LOSS_PARAMETERS}
        implied |= {"booster": body.booster, "objective": model.objective}
        if isinstance(body, TreeEnsemble) and body.n_parallel > 1:
            implied["num_parallel_tree"] = body.n_parallel
        if any(tree.values.shape[1] > 1 for tree in body.trees[-1:]):
            implied["multi_strategy"] = "multi_output_tree"
        if not model.boost_from_average:
            implied["boost_from_average"] = False
        replaced = ["base_score", "boost_from_average", "num_class", "num_target"]
        return self.without(replaced).updated(implied)


class Configuration:
    """The parameters with their defaults, objective and metrics. It never changes."""

    def __init__(self, parsed: Mapping[str, Any], previous: "Configuration | None" = None) -> None:
        values = self.values = with_defaults(parsed)
        self.threads = thread_count(values["nthread"])
        self.context = ComputeContext(values["device"], self.threads, values["seed"])
        self.linear = values["booster"] == "gblinear"
        self.on_gpu = values["device"] != "cpu"
        if self.on_gpu and (self.linear or values["process_type"] == "update"):
            name = "booster='gblinear'" if self.linear else "process_type='update'"
            raise GradwoodError(f"{name} does not run on a GPU. Set device='cpu'.")
        self.drops = not self.linear and (values["rate_drop"] > 0 or values["one_drop"])
        self._checked_with: Workers | None = None

        self._loss = [values.get(name) for name in LOSS_PARAMETERS]
        self._metric_names = values["eval_metric"], values["disable_default_eval_metric"]
        self.objective: Objective
        self.metrics: list[Metric]
        if previous is not None and previous._loss == self._loss:
            self.objective = previous.objective
            if previous._metric_names == self._metric_names:
                self.metrics = previous.metrics
                return
        else:
            self.objective = get_objective(values["objective"], values)
            if previous is not None and previous.objective.name == self.objective.name:
                self.objective.restore(previous.objective.saved_state())
        names = values["eval_metric"]
        if not names and not values["disable_default_eval_metric"]:
            names = [self.objective.default_metric]
        self.metrics = [get_metric(name, values) for name in names]

    def require_agreement(self, workers: Workers) -> None:
        """Raise on every worker unless all can train with these parameters, and have them."""
        if workers.size == 1 or workers is self._checked_with:
            return
        first, *others = workers.gather(as_texts(self.values))
        for rank, other in enumerate(others, 1):
            for name in differences(first, other):
                raise GradwoodError(
                    f"Worker 0 has {name}={first.get(name) or 'unset'}, and worker {rank} has "
                    f"{name}={other.get(name) or 'unset'}. Give all the same parameters."
                )
        if self.linear:  # coordinate descent would need an exchange for every feature
            raise GradwoodError(
                "booster='gblinear' does not train on several workers. Use trees, or one process."
            )
        self._checked_with = workers

    @property
    def max_delta_step(self) -> float:
        return self.values.get("max_delta_step", self.objective.values.get("max_delta_step", 0.0))

    def unused_parameters(self) -> list[str]:
        """Return those that differ from their default, and that nothing in this model reads."""
        values = self.values
        read = {"eta", "lambda", "alpha", "updater", *self.objective.values}
        if values["eval_metric"]:
            read.update(READ_BY_METRICS)
        others = ("Trees", "Dropout") if self.linear else ("Linear model",)
        return [
            name
            for section in (*others, "Objectives", "Ranking")
            for name, default, *_ in SECTIONS[section]
            if name not in read and values.get(name, default) != default
        ]

    def output_counts(self, label_width: int) -> tuple[int, int]:
        """Return (n_classes, n_targets) for labels with this many columns."""
        n_classes, n_targets = self.values["num_class"], self.values["num_target"]
        if n_classes > 1 and max(label_width, n_targets) > 1:
            raise GradwoodError(
                "num_class is set, and there are several targets. Give one column of class "
                "numbers, or leave num_class out to predict each column."
            )
        if n_classes > 1:
            return n_classes, 1
        needed = self.objective.n_outputs(label_width)
        return n_classes, n_targets if needed == 1 else needed
