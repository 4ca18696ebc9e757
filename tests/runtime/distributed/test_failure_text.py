from gradwood.runtime.distributed import cluster
from gradwood.runtime.errors import GradwoodError, Option


def test_an_option_in_a_workers_failure_is_still_spelled_by_the_front_end():
    error = GradwoodError("Give ", Option("sheet", "a b"), " or ", Option("scratch"), ".")
    received = cluster.WorkerError(*cluster._parts(error.spelled(cluster._quoted)))
    assert str(received) == "Give sheet='a b' or scratch=."
    assert received.spelled(Option.as_flag) == "Give --sheet 'a b' or --scratch."
