"""Each phase of growth against plain NumPy, by inspecting the workspace between phases."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from trees.random_trees import as_sparse

from gradwood.runtime.counter_rng import key_for
from gradwood.runtime.kernels.thread_team import ThreadTeam
from gradwood.runtime.workers import Workers
from gradwood.trees.binning.binned_matrix import BinnedMatrix, find_cuts
from gradwood.trees.grow.phases import schedule, state
from gradwood.trees.grow.phases.thread_loop import run_phases
from gradwood.trees.grow.settings import GrowthSettings


class Growth:
    """Grows one tree, a phase at a time."""

    def __init__(self, x, settings, tasks=1, categorical=(), sparse=False, max_bin=256, outlier=1):
        rng, n_rows = np.random.default_rng(0), len(x)
        signal = np.nan_to_num(np.sin(x[:, :3] * 2.1), nan=0.7).sum(axis=1)
        pairs = np.stack([signal + rng.normal(size=n_rows), rng.uniform(0.2, 1.5, n_rows)], -1)
        pairs[0] *= outlier
        self.gradients, given = np.float32(pairs), as_sparse(x) if sparse else x
        self.cuts = find_cuts(given, max_bin, np.isin(np.arange(x.shape[1]), categorical))
        self.bins = np.zeros(x.shape, int)
        for j, column in enumerate(x.T):
            numbers = np.searchsorted(self.cuts.thresholds(j), column, side="right") + 1
            self.bins[:, j] = np.where(np.isnan(column), 0, numbers)
        cells, margin = BinnedMatrix(given, self.cuts).cells, np.zeros((1, n_rows), np.float32)
        self.w = w = state.make_workspace(
            cells, self.gradients[None], margin, 1, settings, 63, tasks, Workers()
        )
        w.criteria.params[0] = tuple(getattr(settings, name) for name in state.GROWTH_PARAMS.names)
        self.state = w.state[0]
        self.state["key"] = int(key_for(0)) >> 1
        self.state["stepwise"] = self.state["add_to_margin"] = True
        self._team = ThreadTeam(tasks, run_phases, w)

    def after_each(self, wanted):
        while (phase := self._team.run(False)) < schedule.DONE:
            if phase == wanted:
                yield
        assert phase == schedule.DONE

    def rows_of(self, node, sampled=True):
        spans = self.w.rows.spans[int(not sampled) :: 2, node]
        return np.concatenate([self.w.rows.order[begin:end] for begin, end in spans])

    def quantized(self):
        return np.rint(self.gradients * self.w.rows.scales[0]).astype(np.int64)


def table(n_rows, levels, missing=0.1):
    rng = np.random.default_rng(n_rows)
    x = rng.integers(levels, size=(n_rows, len(levels))).astype(np.float32)
    x[rng.random(x.shape) < missing] = np.nan
    return x


#: Each is a table, the options that it needs, and whether it is (packed, bundled, in CSR form).
LAYOUTS = {
    "wide sums": (table(700, [40] * 11), {}, (False, False, False)),
    "packed sums": (table(9000, [90] * 11), {}, (True, False, False)),
    "an outlier": (table(9000, [90] * 3), {"outlier": 1e6}, (False, False, False)),
    "two stripes": (table(4200, [50] * 70), {}, (True, False, False)),
    "bundled": (table(9000, [2, 3, 2, 4, 90, 2, 3]), {}, (True, True, False)),
    "sparse": (table(5000, [60] * 6, [0.9, 0.2] * 3), {"sparse": True}, (True, False, True)),
    "many bins": (table(3000, [400, 90, 500]), {"max_bin": 1024}, (False, False, True)),
}


@pytest.mark.parametrize("tasks", [1, 3])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_histograms_match_add_at(layout, tasks):
    x, options, expected_layout = LAYOUTS[layout]
    growth = Growth(x, GrowthSettings(max_depth=4, subsample=0.9), tasks, **options)
    w, n_bins, n_subtracted = growth.w, len(growth.cuts.edges), 0
    for _ in growth.after_each(schedule.SEARCH):  # which adds the spare slots, and subtracts
        jobs = w.batch.jobs[: growth.state["n_jobs"]]
        subtracted = jobs["derived"][jobs["derived"] != state.NONE]
        n_subtracted += len(subtracted)
        for node in (*jobs["built"], *subtracted):
            rows, expected = growth.rows_of(node), np.zeros((n_bins, 2), np.int64)
            sums = growth.quantized()[rows]
            np.add.at(expected, growth.bins[rows] + growth.cuts.starts[:-1], sums[:, None])
            found = w.batch.histograms[w.nodes.states["slot"][node], 0, :n_bins]
            # Absent entries are never counted: the search infers them from the node's sums.
            counted = np.ones(n_bins, bool)
            counted[growth.cuts.starts[:-1]] = layout != "sparse"
            np.testing.assert_array_equal(found[counted], expected[counted])
            np.testing.assert_array_equal(w.nodes.sums[node, 0], sums.sum(axis=0))
    assert n_subtracted >= 3
    cells = w.cells
    has = growth.state["packed"], len(cells.bundles.members), len(cells.entries)
    assert tuple(map(bool, has)) == expected_layout


def weigh(sums, bounds, s):
    g, h = sums
    weight = -np.sign(g) * max(abs(g) - s.reg_alpha, 0) / (h + s.reg_lambda)
    weight = np.clip(np.clip(weight, -(s.max_delta_step or 1e9), s.max_delta_step or 1e9), *bounds)
    penalty = (h + s.reg_lambda) * weight**2 + 2 * s.reg_alpha * abs(weight)
    return weight, -(2 * g * weight + penalty)


def every_left_side(bins, is_categorical, one_hot):
    present, missing = np.unique(bins[bins > 0]), bins == 0
    if is_categorical:
        sizes = [1] if one_hot else range(1, len(present))
        sides = [~np.isin(bins, right) for size in sizes for right in combinations(present, size)]
    else:
        sides = [bins <= last for last in (0, *present)]
    return [side for left in sides for side in (left & ~missing, left | missing)]


def goes_left(bins, splits, index):
    split = splits.records[index]
    members = splits.sets[index, : split["set_size"]]
    left = ~np.isin(bins, members) if len(members) else bins <= split["bin"]
    return np.where(bins == 0, split["default_left"] > 0, left)


PLAIN = GrowthSettings(max_depth=3)
SEARCHES = {
    "numbers": (PLAIN, (), 0),
    "missing values": (PLAIN, (), 0.2),
    "regularised": (replace(PLAIN, reg_alpha=2, reg_lambda=5, min_child_weight=30), (), 0.2),
    "clipped": (replace(PLAIN, max_delta_step=0.8), (), 0.2),
    "monotone": (replace(PLAIN, monotone=(1, -1, 1, 0)), (), 0.2),
    "interactions": (replace(PLAIN, interactions=((0, 3), (1, 2))), (), 0.2),
    "one-hot": (replace(PLAIN, max_cat_to_onehot=100), (0, 1), 0.2),
    # Without regularisation, the best subset is a prefix of the categories sorted by weight.
    "sets": (replace(PLAIN, reg_lambda=0, min_child_weight=0), (0, 1), 0),
}


@pytest.mark.parametrize("name", SEARCHES)
def test_the_search_finds_the_best_of_all_splits(name):
    settings, categorical, missing = SEARCHES[name]
    growth = Growth(table(500, [6, 5, 9, 12], missing), settings, categorical=categorical)
    w, signs, n_found = growth.w, settings.monotone or (0,) * 4, 0
    for _ in growth.after_each(schedule.SEARCH):
        for position, node in enumerate(w.batch.nodes[: growth.state["n_batch"]]):
            rows, bounds = growth.rows_of(node), w.nodes.bounds[node, 0]
            pairs, bins = np.float64(growth.gradients[rows]), growth.bins[rows]
            above, path = node, set()
            while above:
                above = w.nodes.states["parent"][above]
                path.add(w.nodes.tree["feature"][above])
            groups = [group for group in settings.interactions or [range(4)] if path <= set(group)]

            best = -np.inf
            for j in set().union(*groups):
                for left in every_left_side(bins[:, j], j in categorical, name == "one-hot"):
                    sums = pairs[left].sum(axis=0), pairs[~left].sum(axis=0)
                    if min(sums[0][1], sums[1][1]) >= max(settings.min_child_weight, 1e-9):
                        (low, first), (high, second) = (weigh(s, bounds, settings) for s in sums)
                        if signs[j] * (high - low) >= 0:
                            best = max(best, first + second)

            split = w.batch.candidates.records[position]
            if split["feature"] == state.NONE:
                assert best <= weigh(pairs.sum(axis=0), bounds, settings)[1] + 2e-6
                continue
            n_found += 1
            assert split["score"] == pytest.approx(best, rel=1e-9)
            left = goes_left(bins[:, split["feature"]], w.batch.candidates, position)
            left_sums = growth.quantized()[rows[left]].sum(axis=0)
            np.testing.assert_array_equal(w.batch.candidates.left_sums[position, 0], left_sums)
    assert n_found >= 3


@pytest.mark.parametrize("tasks", [1, 3])
@pytest.mark.parametrize("layout", ["wide sums", "packed sums", "sparse", "many bins"])
def test_a_partition_is_stable_and_children_make_up_their_parent(layout, tasks, monkeypatch):
    monkeypatch.setattr(state, "_SHARD_ROWS", 600)
    x, options, _ = LAYOUTS[layout]
    growth = Growth(x, GrowthSettings(max_depth=4, subsample=0.7), tasks, (1,), **options)
    nodes = growth.w.nodes
    next(growth.after_each(schedule.INIT_ROOT))
    rows = {(0, sampled): growth.rows_of(0, sampled) for sampled in (True, False)}
    assert all((np.diff(np.int64(part)) > 0).all() for part in rows.values())
    np.testing.assert_array_equal(np.sort(np.concatenate([*rows.values()])), np.arange(len(x)))

    def check_children(first, sampled):
        for left in range(first, growth.state["n_nodes"], 2):
            parent = nodes.states["parent"][left]
            if nodes.states["partitioned"][parent]:
                before, feature = rows[parent, sampled], nodes.tree["feature"][parent]
                is_left = goes_left(growth.bins[before, feature], nodes.splits, parent)
                for child, expected in (left, before[is_left]), (left + 1, before[~is_left]):
                    rows[child, sampled], found = expected, growth.rows_of(child, sampled)
                    regrouped = nodes.states["partitioned"][child]  # by its own children, since
                    np.testing.assert_array_equal(np.sort(found) if regrouped else found, expected)

    for _ in growth.after_each(schedule.PARTITION):
        check_children(growth.state["first_new"], sampled=True)
    assert growth.state["n_codes"]  # with a set of categories, left-out rows are partitioned too
    check_children(1, sampled=False)
    assert len(rows) >= 2 * 11
