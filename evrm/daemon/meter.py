"""From an instance's counters to its use and pressure."""

import math

from evrm.backend import UNKNOWN, Sample
from evrm.resources import CPU, RESOURCES

_NONE = (0.0,) * len(RESOURCES)
_UNKNOWN = (UNKNOWN,) * len(RESOURCES)
# Memory stalls for this part of the time count as full pressure.
_FULL_STALL = 0.2
# A guest's own threads wait for each other a little; beyond this, a neighbour has its CPU.
_MUCH_STOLEN = 0.3


class Meter:
    """Rates between two samples. A counter that fell, or a gap that is too long, gives unknown."""

    def __init__(self) -> None:
        self.last: Sample | None = None
        self.usage: tuple[float, ...] = _UNKNOWN
        self.pressure: tuple[float, ...] = _NONE
        self.cpu_stall = UNKNOWN  # the part of the time spent waiting for a CPU
        self.growth_bytes_s = 0.0
        self.has_rates = False
        self._fresh_at_s = -math.inf

    def update(self, sample: Sample | None, now_s: float, stale_after_s: float) -> None:
        last = self.last
        if sample is None or (last and sample.time_s <= last.time_s):
            if sample is None or now_s - self._fresh_at_s > stale_after_s:
                self._forget()
            return
        self.last, self._fresh_at_s = sample, now_s
        if last is None or (elapsed_s := sample.time_s - last.time_s) > stale_after_s:
            self._forget()
            return
        self.has_rates = True
        self.usage = (
            _rise(last.cpu_s, sample.cpu_s) / elapsed_s,
            sample.memory_bytes,
            _rise(last.net_in_bytes, sample.net_in_bytes) / elapsed_s,
            _rise(last.net_out_bytes, sample.net_out_bytes) / elapsed_s,
        )
        periods = sample.periods - last.periods
        throttled = (sample.throttled_periods - last.throttled_periods) / periods if periods else 0
        if (stolen := (sample.stolen_s - last.stolen_s) / elapsed_s) > _MUCH_STOLEN:
            throttled = max(stolen, _ratio(throttled))
        stalled = (sample.memory_stall_s - last.memory_stall_s) / elapsed_s / _FULL_STALL
        killed = sample.oom_kills > last.oom_kills
        self.pressure = (_ratio(throttled), 1.0 if killed else _ratio(stalled), 0.0, 0.0)
        self.cpu_stall = _rise(last.cpu_stall_s, sample.cpu_stall_s) / elapsed_s
        growth = sample.growth_bytes_s
        if math.isnan(growth):
            growth = (sample.memory_bytes - last.memory_bytes) / elapsed_s
        self.growth_bytes_s = growth if growth > 0 else 0.0

    def skip_if_still(self, sample: Sample | None, now_s: float) -> bool:
        """Take a sample without any sums, if the instance was at rest and still is."""
        last = self.last
        if sample is None or last is None or self.usage[CPU] != 0 or sample.cpu_s != last.cpu_s:
            return False
        self.last, self._fresh_at_s = sample, now_s
        return True

    def _forget(self) -> None:
        self.usage, self.pressure = _UNKNOWN, _NONE
        self.cpu_stall, self.growth_bytes_s = UNKNOWN, 0.0


def _rise(before: float, after: float) -> float:
    return after - before if after >= before else UNKNOWN


def _ratio(value: float) -> float:
    return min(value, 1.0) if value > 0 else 0.0
