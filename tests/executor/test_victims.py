"""Which instances can be made the first victim, by their processes' scores."""

import pytest

from evrm.core.contracts import Target
from evrm.core.resources import MEMORY
from evrm.executor.victims import SCORE, knob, plan


@pytest.mark.parametrize(
    ("original", "scores", "borrows", "written"),
    [
        (0, {0}, True, 1000),
        (0, {1000}, True, None),
        (0, {1000, 100}, True, 1000),  # a process has joined
        (0, {1000, 0, 100}, False, 0),
        (0, {0, 100}, True, None),  # one score could not put both back
        (1000, {0, 1000}, True, None),
        (0, set(), True, None),
    ],
)
def test_the_score_to_write(original, scores, borrows, written):
    target, scores = Target({MEMORY: 1}, {MEMORY: 2}, first_victim=borrows), frozenset(scores)
    assert plan(target, {SCORE: original}, knob(scores), scores).get(SCORE) == written
