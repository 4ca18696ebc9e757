import pickle

import pytest

from gradwood.runtime.distributed.plain_data import from_bytes, to_bytes
from gradwood.runtime.errors import GradwoodError, Option


@pytest.mark.parametrize(
    ("option", "keyword", "flag"),
    [
        (Option("split_by"), "split_by=", "--split-by"),
        (Option("split_by", "shop id"), "split_by='shop id'", "--split-by 'shop id'"),
        (Option("skip_rows", 0), "skip_rows=0", "--skip-rows 0"),
        (Option("header", False), "header=False", "--no-header"),
        (Option("drop", ["a", "b c"]), "drop=['a', 'b c']", "--drop a --drop 'b c'"),
        (Option("set", {"eta": 1}), "set={'eta': 1}", "--set eta=1"),
        (Option("resume", True), "resume=True", "--resume"),
    ],
)
def test_each_front_end_spells_an_option_its_own_way(option, keyword, flag):
    error = GradwoodError("a.csv: ", GradwoodError("give ", option, "."))
    for copy in error, pickle.loads(pickle.dumps(error)), from_bytes(to_bytes(error)):
        assert str(copy) == f"a.csv: give {keyword}."
        assert copy.spelled(Option.as_flag) == f"a.csv: give {flag}."
