"""The requests of the last moments, and what they say about a target."""

import math
import threading
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from evrm.core.latency import LatencyReading, LatencyTarget
from evrm.core.state import Array

# Single latencies are counted in buckets of 3%, one of which ends at the target.
_RATIOS = 1.03 ** np.arange(-250, 251)
_AROUND = np.array([0.99, 1.01])
_DOUBT = "its latency and its target lie in one bucket of the histogram; add an edge at the target"
_SLOT_S = 0.25  # what comes within this long is kept together
_SURELY_MISSED, _SURELY_MISSED_PROBES = (
    10,
    3,
)  # so many slow requests need no quick ones to be judged


class Counts(NamedTuple):
    """A cumulative histogram, as Prometheus has them."""

    edges_s: Array
    up_to: Array  # how many took no longer than each edge, and last how many there were in all


class Window:
    """Any thread may add to it. It holds either requests or a quantile, whichever came last."""

    def __init__(self, target: LatencyTarget) -> None:
        self._target, self._lock = target, threading.Lock()
        self._edges_s: Array = np.zeros(0)
        self._slots: deque[tuple[float, Array]] = deque()
        self._unread: Array = np.zeros(1)
        self._quantile: tuple[float, float] | None = None  # the time, and the latency
        self._news = 0.0
        self._trouble: LatencyReading | None = None

    def add_requests(self, now_s: float, latencies_s: Sequence[float]) -> None:
        edges_s = self._target.target_s * _RATIOS
        counts = np.bincount(np.searchsorted(edges_s, latencies_s), minlength=len(edges_s) + 1)
        self.add_counts(now_s, Counts(edges_s, counts.cumsum().astype(float)))

    def add_counts(self, now_s: float, counts: Counts) -> None:
        with self._lock:
            if not np.array_equal(counts.edges_s, self._edges_s):
                self._clear()
                self._edges_s, self._unread = counts.edges_s, 0 * counts.up_to
            self._trouble = self._quantile = None
            self._unread = self._unread + counts.up_to
            if self._slots and now_s - self._slots[-1][0] < _SLOT_S:
                self._slots[-1] = self._slots[-1][0], self._slots[-1][1] + counts.up_to
            else:
                self._slots.append((now_s, counts.up_to))
            self._forget(now_s)

    def add_quantile(self, now_s: float, seen_s: float, news: float = 1.0) -> None:
        with self._lock:
            self._clear()
            self._quantile, self._news = (now_s, seen_s), min(self._news + news, 1.0)

    def lose(self, why: str, source_failed: bool = False) -> None:
        """What is known no longer counts."""
        with self._lock:
            self._clear()
            self._trouble = LatencyReading(unknown=why, source_failed=source_failed)

    def read(self, now_s: float) -> LatencyReading:
        """Once a tick: the burn rate is of what has come since the last call."""
        with self._lock:
            self._forget(now_s)
            new, self._unread, news, self._news = self._unread, 0 * self._unread, self._news, 0.0
            if self._trouble:
                return self._trouble
            if self._quantile:
                return LatencyReading.of_quantile(self._quantile[1], self._target, news)
            if not self._slots:
                return LatencyReading(unknown=f"no figure has come for {self._target.window_s:g} s")
            return self._of_requests(new)

    def _of_requests(self, new: Array) -> LatencyReading:
        target, allowed = self._target, 1 - self._target.quantile
        since = np.cumsum([up_to for _, up_to in reversed(self._slots)], 0)
        whole, needed = since[-1], math.ceil(round(0.5 / allowed, 6))
        surely_missed = _SURELY_MISSED
        if target.source == "probe":  # they go one at a time, so a slow service gets few
            needed = min(needed, math.ceil(target.window_s / 2 / max(target.target_s, 0.02)))
            surely_missed = _SURELY_MISSED_PROBES
        if whole[-1] < needed and self._slow(whole) < surely_missed:
            return LatencyReading(
                unknown=f"it has too few requests: {needed} in {target.window_s:g} s are needed"
            )
        seen_s, last_edge_s = self._quantile_s(whole), self._edges_s[-1]
        if last_edge_s < min(seen_s, target.target_s):
            why = f"the histogram's buckets end at {last_edge_s:g} s; add one beyond the target"
            return LatencyReading(unknown=why, source_failed=True)
        enough = since[:, -1] >= max(4 * needed, new[-1])
        recent_s = self._quantile_s(since[enough.argmax()]) if enough.any() else seen_s
        burn = self._slow(new) / new[-1] / allowed if new[-1] else 0.0
        news = min(float(new[-1]) * allowed, 1.0)
        seen_in, *target_in = np.searchsorted(self._edges_s, [seen_s, *target.target_s * _AROUND])
        doubt = _DOUBT if {seen_in} == set(target_in) else None
        return LatencyReading(seen_s, recent_s, float(burn), news, doubt=doubt)

    def _slow(self, up_to: Array) -> float:
        quick = np.interp(self._target.target_s, [0, *self._edges_s], [0, *up_to[:-1]])
        return float(up_to[-1] - quick)

    def _quantile_s(self, up_to: Array) -> float:
        """A bucket's requests are taken to be evenly spread. Beyond the last edge, just over it."""
        rank = self._target.quantile * up_to[-1] * (1 - 1e-12)
        at = int(np.searchsorted(up_to, rank))
        if at == len(self._edges_s):
            return float(self._edges_s[-1] * 1.001)
        low_s, below = (self._edges_s[at - 1], up_to[at - 1]) if at else (0.0, 0.0)
        return float(np.interp(rank, [below, up_to[at]], [low_s, self._edges_s[at]]))

    def _forget(self, now_s: float) -> None:
        oldest_s = now_s - self._target.window_s
        while self._slots and self._slots[0][0] <= oldest_s:
            self._slots.popleft()
        if self._quantile and self._quantile[0] <= oldest_s:
            self._quantile = None

    def _clear(self) -> None:
        self._slots.clear()
        self._unread, self._trouble, self._quantile = 0 * self._unread, None, None
