"""The parameters of tree growth."""

from dataclasses import dataclass, field

from gradwood.runtime.arrays import Array

#: XGBoost makes no split that gains less, whatever gamma is.
MIN_GAIN = 1e-6


@dataclass(frozen=True)
class GrowthSettings:
    """The tree parameters, with XGBoost's meanings and defaults. The caller checks their ranges."""

    eta: float = 0.3
    gamma: float = 0.0
    reg_lambda: float = 1.0
    reg_alpha: float = 0.0
    max_depth: int = 6
    max_leaves: int = 0
    leafwise: bool = False
    min_child_weight: float = 1.0
    max_delta_step: float = 0.0
    subsample: float = 1.0
    gradient_sampling: bool = False
    colsample_bytree: float = 1.0
    colsample_bylevel: float = 1.0
    colsample_bynode: float = 1.0
    max_cat_to_onehot: int = 4
    max_cat_threshold: int = 64
    max_thresholds: int = 0  # not XGBoost's: 0 tries every threshold
    min_data_in_leaf: int = 0  # not XGBoost's: 0 counts no rows
    refit_leaves: bool = False  # not XGBoost's: see RefittingBuilder
    split_projections: int = 0  # likewise
    number_leaves: bool = False  # a node's value is its number: see RowPartition
    min_gain: float = MIN_GAIN
    monotone: tuple[int, ...] = ()
    interactions: tuple[tuple[int, ...], ...] = ()
    feature_weights: tuple[float, ...] = ()
    #: (n_rows,) bool: this worker's rows that count towards `min_data_in_leaf`, or None for all.
    counted_rows: Array | None = field(default=None, compare=False)
