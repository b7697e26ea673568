from evrm.calculator.cpu.pinning import PinRequest, place
from evrm.core.contracts import Core
from evrm.core.resources import BEST_EFFORT, EXCLUSIVE, RESERVED, STANDARD

# Two NUMA nodes of two cores, each with two threads.
CORES = [Core(0, (0, 4)), Core(0, (1, 5)), Core(1, (2, 6)), Core(1, (3, 7))]


def test_whole_cores_within_one_node_and_who_shares_them():
    placement = place([PinRequest("db", EXCLUSIVE, 1), PinRequest("api", RESERVED, 3)], CORES)
    assert placement.cpus("db", EXCLUSIVE) == (3, 7)
    assert placement.cpus("api", RESERVED) == (0, 1, 4, 5)
    assert placement.cpus("web", STANDARD) == (2, 6)
    assert placement.cpus("batch", BEST_EFFORT) == (0, 1, 2, 4, 5, 6)


def test_refusals_give_the_reason():
    asked = [PinRequest(name, EXCLUSIVE, n) for name, n in (("wide", 5), ("a", 4), ("last", 4))]
    assert place(asked, CORES).refused == {
        "wide": "no NUMA node has 5 free CPUs",
        "last": "it would leave no core for the other instances",
    }


def test_nobody_is_pinned_while_nobody_asks():
    assert place([], CORES).cpus("web", STANDARD) is None
