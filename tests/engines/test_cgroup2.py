"""Engine tests that run again on a cgroup v2 kernel, all in one boot of a guest."""

import pytest

from tests.lab.cgroup2 import run_pytest

pytestmark = [pytest.mark.engine, pytest.mark.alone]

# Under emulation everything takes about ten times as long, so pick with care.
TESTS = [
    "test_docker_v2.py",
    "test_shaper.py::test_the_leaf_queue_is_the_fairest_that_the_kernel_has",
]


@pytest.mark.timeout(900)  # the first run also downloads a kernel
def test_on_cgroup_v2():
    result = run_pytest(
        ["-v", "--tb=short", *(f"tests/engines/{test}" for test in TESTS)], timeout_s=700
    )
    assert result.returncode == 0, result.output
    assert set(result.outcomes.values()) == {"passed"}
    assert len(result.outcomes) == 3
