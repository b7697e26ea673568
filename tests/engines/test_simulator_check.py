import pytest

from benchmarks.simulator_check import cases, measured, simulated

pytestmark = [pytest.mark.engine, pytest.mark.alone]


def test_the_simulator_predicts_completion_time_and_throttling(docker_lab):
    chosen = cases(seconds=8, cores=0.1)
    for case, (seconds, ratio) in zip(chosen, measured(docker_lab, chosen), strict=True):
        our_seconds, our_ratio = simulated(case)
        assert our_seconds == pytest.approx(seconds, rel=0.15), case.name
        assert our_ratio == pytest.approx(ratio, abs=0.1), case.name
