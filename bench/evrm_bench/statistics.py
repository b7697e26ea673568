"""Summing up a few noisy figures."""

import math
from collections.abc import Sequence
from statistics import median


def spread(values: Sequence[float]) -> dict[str, float] | None:
    """The median and its 95% interval by ranks, which up to eight values is their whole range."""
    if not values:
        return None
    ordered, count = sorted(values), len(values)
    left_out = 0
    # Leave out one more at each end while the median lies beyond it at most 1 time in 40.
    while 40 * sum(math.comb(count, k) for k in range(left_out + 2)) <= 2**count:
        left_out += 1
    return {"median": median(ordered), "low": ordered[left_out], "high": ordered[-1 - left_out]}
