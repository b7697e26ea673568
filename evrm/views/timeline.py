"""One instance's use of one resource, on steps that all instances share."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from evrm.core.state import Array, Ints

MOST_STEPS = 2**16  # a longer history gets longer steps
_BRIDGED_STEPS = 2  # clocks jitter, and that leaves a step without a sample


class Stretch(NamedTuple):
    """Rows that were read together, boiled down to one for each step."""

    steps: Ints
    usage: Array
    pressure: Array | None  # None if it is 0 throughout

    @classmethod
    def of(cls, steps: Ints, usage: Array, pressure: Array, peak: bool) -> "Stretch":
        known = ~np.isnan(usage)
        steps, usage, pressure = steps[known], usage[known], np.nan_to_num(pressure[known])
        if not steps.size:
            return cls(steps, usage, None)
        starts = np.flatnonzero(np.diff(steps, prepend=-1))
        counts = np.diff(starts, append=steps.size)
        means = [np.add.reduceat(values, starts) / counts for values in (usage, pressure)]
        return cls(
            steps[starts].astype(np.int32),
            (np.maximum.reduceat(usage, starts) if peak else means[0]).astype(np.float32),
            means[1].astype(np.float32) if pressure.any() else None,
        )


class Course(NamedTuple):
    """From its first known step to its last. Use is NaN where it did not run."""

    first: int = 0
    usage: Array = np.zeros(0, np.float32)
    pressure: Array = np.zeros(0, np.float32)

    @classmethod
    def of(cls, stretches: Sequence[Stretch]) -> "Course":
        if not (stretches := [stretch for stretch in stretches if stretch.steps.size]):
            return cls()
        first = min(int(stretch.steps.min()) for stretch in stretches)
        size = max(int(stretch.steps.max()) for stretch in stretches) - first + 1
        usage, pressure = np.full(size, np.nan, np.float32), np.zeros(size, np.float32)
        for steps, its_usage, its_pressure in stretches:
            usage[steps - first] = np.fmax(usage[steps - first], its_usage)
            if its_pressure is not None:
                pressure[steps - first] = its_pressure
        places = np.arange(size)
        latest = np.maximum.accumulate(np.where(np.isnan(usage), 0, places))
        bridged = np.where(places - latest <= _BRIDGED_STEPS, usage[latest], np.float32(np.nan))
        return cls(first, bridged, pressure)

    @property
    def span(self) -> slice:
        return slice(self.first, self.first + self.usage.size)

    @property
    def known(self) -> Array:
        found: Array = self.usage[~np.isnan(self.usage)]
        return found

    def quantile(self, part: float) -> float:
        return float(np.quantile(known, part)) if (known := self.known).size else 0.0

    def window(self, start: int, length: int) -> Array:
        """Its use in any steps, within its span or not."""
        found = np.full(length, np.nan, np.float32)
        own = self.usage[max(start - self.first, 0) : max(start + length - self.first, 0)]
        at = max(self.first - start, 0)
        found[at : at + own.size] = own
        return found


def summed(courses: Iterable[Course], steps: int) -> Array:
    total = np.zeros(steps)
    for course in courses:
        total[course.span] += np.nan_to_num(course.usage)
    return total
