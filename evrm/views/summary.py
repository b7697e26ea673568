"""A recording boiled down to totals and curves, one piece at a time."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import SupportsIndex

import numpy as np

from evrm.core.errors import EvrmError
from evrm.core.resources import COMMON, CPU, MIB
from evrm.core.state import Array
from evrm.telemetry.recording import Recording, Rows
from evrm.telemetry.store import start_of
from evrm.views.moments import show_moment

SHORT_FROM = 0.1  # the pressure at which an instance counts as short
CURVES = ("usage", "share", "ceiling", "owner_limit", "pool", "pressure")
_BUCKETS = 300
_LONGEST_TICK_S = 60.0
_BIN = math.log(1.02)

Totals = defaultdict[str, Array]  # per resource: seconds, or amounts times seconds


def _totals() -> Totals:
    return defaultdict(lambda: np.zeros(len(COMMON)))


@dataclass
class InstanceSummary:
    name: str
    backend: str
    service_class: str = ""
    by_mode: dict[str, Totals] = field(default_factory=lambda: defaultdict(_totals))
    peak: Array = field(default_factory=lambda: np.full(len(COMMON), np.nan))
    owner_limit: Array = field(default_factory=lambda: np.full(len(COMMON), np.inf))
    pool_cores: float = 0.0  # the most that the pool held
    cpu_bins: Counter[int] = field(default_factory=Counter)
    # Per piece read: its buckets, and for each the curves' sums, their counts and the peak.
    pieces: list[tuple[Array, Array, Array, Array]] = field(default_factory=list)
    last: Array | None = None  # the last row's time, shares and ceilings

    def total(self, key: str) -> Array:
        return sum((totals[key] for totals in self.by_mode.values()), np.zeros(len(COMMON)))

    def mean(self, key: str, resource: SupportsIndex) -> float:
        return ratio(self.total(key)[resource], self.total("seconds")[resource])

    def cpu_quantile(self, part: float) -> float:
        """Too high by 2% at most."""
        left = part * self.cpu_bins.total()
        for index, count in sorted(self.cpu_bins.items()):
            if (left := left - count) <= 0:
                return min(math.exp(index * _BIN), float(self.peak[CPU]))
        return math.nan

    def curves(self) -> dict[str, Array]:
        """[buckets, resources] of each mean, the peak use and the count of ticks; NaN for none."""
        sums, counts = np.zeros((2, _BUCKETS + 1, len(CURVES), len(COMMON)))
        peaks = np.full((_BUCKETS + 1, len(COMMON)), np.nan)
        for buckets, piece_sums, piece_counts, piece_peaks in self.pieces:
            at = buckets.astype(int)
            np.add.at(sums, at, piece_sums)
            np.add.at(counts, at, piece_counts)
            np.fmax.at(peaks, at, piece_peaks)
        means = sums / np.where(counts > 0, counts, np.nan)
        extras = {"peak": peaks, "ticks": counts[:, CURVES.index("pool")]}
        return {key: means[:, index] for index, key in enumerate(CURVES)} | extras


@dataclass
class Summary:
    start_s: float
    end_s: float
    tick_s: float
    instances: list[InstanceSummary] = field(default_factory=list)
    policies: set[str] = field(default_factory=set)
    damaged: list[str] = field(default_factory=list)

    @property
    def bucket_s(self) -> float:
        # Wider than a tick, so that jitter leaves no bucket empty.
        return max((self.end_s - self.start_s) / _BUCKETS, 2 * self.tick_s)

    @property
    def bucket_times_s(self) -> Array:
        return np.minimum(self.start_s + np.arange(_BUCKETS + 1) * self.bucket_s, self.end_s)

    @property
    def modes(self) -> list[str]:
        return sorted({mode for instance in self.instances for mode in instance.by_mode})

    def total(self, mode: str, key: str) -> Array:
        amounts = (i.by_mode[mode][key] for i in self.instances if mode in i.by_mode)
        return sum(amounts, np.zeros(len(COMMON)))


def ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole else math.nan


def summarise(
    recording: Recording,
    since_s: float,
    until_s: float,
    match: str,
    progress: Callable[[str, int, int], None],
) -> Summary:
    stamps = recording.covering(since_s, until_s)
    span = _span(recording, stamps, since_s, until_s)
    summary, found = Summary(*span), dict[tuple[str, str], InstanceSummary]()
    for done, stamp in enumerate(stamps):
        if done:
            progress("reading", done, len(stamps))
        for rows in recording.rows(stamp, since_s, until_s):
            if fnmatchcase(rows.name, match):
                key = (rows.name, rows.backend)
                _add(found.setdefault(key, InstanceSummary(*key)), rows, summary)
                summary.policies.add(rows.policy)
    if not found:
        raise EvrmError(f"no recorded instance fits --match {match!r}; try '*'")
    summary.instances = sorted(found.values(), key=lambda i: (-i.total("used")[CPU], i.name))
    summary.damaged = sorted(recording.damaged)
    return summary


def _span(
    recording: Recording, stamps: list[str], since_s: float, until_s: float
) -> tuple[float, float, float]:
    """The first and last time within the limits, and the length of a tick."""
    first = next((r for stamp in stamps for r in recording.rows(stamp, since_s, until_s)), None)
    if first is None and recording.damaged:
        raise EvrmError(
            f"{recording.folder / min(recording.damaged)} is damaged, or was saved by another"
            " program; copy the recording again as the daemon wrote it"
        )
    if first is None:
        if not (math.isfinite(since_s) or math.isfinite(until_s)):
            raise EvrmError(f"{recording.folder} has no rows yet; let `evrm run` record some")
        raise EvrmError(
            f"{recording.folder} has no readable rows in that time; its first file is from"
            f" {show_moment(start_of(recording.stamps[0]))}, so check --since and --until"
        )
    ends = (
        [float(rows.time_s.max()) for rows in recording.rows(stamp, since_s, until_s, None, tail)]
        for stamp in reversed(stamps)
        for tail in (MIB, None)
    )
    steps_s = np.diff(first.time_s)
    tick_s = float(np.clip(np.median(steps_s), 0.1, _LONGEST_TICK_S)) if steps_s.size else 1.0
    return float(first.time_s[0]), max(next(filter(None, ends), [first.time_s[0]])), tick_s


def _add(instance: InstanceSummary, rows: Rows, summary: Summary) -> None:
    usage, share, ceiling, owner, pool, pressure = figures = [rows.of(key) for key in CURVES]
    table = np.column_stack([rows.time_s, share, ceiling])
    before = np.vstack([table[:1] if instance.last is None else instance.last, table[:-1]])
    # A row stands for the time since the one before, unless that is a gap in the recording.
    steps_s = rows.time_s - before[:, 0]
    typical_s = min(np.median(steps_s), _LONGEST_TICK_S) if len(steps_s) > 2 else summary.tick_s
    unbroken = (steps_s > 0) & (steps_s <= 3 * typical_s)
    seconds = np.where(unbroken, steps_s, typical_s)[:, None] * ~np.isnan(usage)
    # Use is judged against the share and ceiling that held while it was measured.
    held_share, held_ceiling = np.hsplit(np.where(unbroken[:, None], before, table)[:, 1:], 2)
    managed, limited, short = rows.of("managed") > 0, np.isfinite(owner), pressure >= SHORT_FROM
    totals = instance.by_mode[rows.mode]
    for key, values in {
        "seconds": 1.0,
        "used": usage,
        "short_s": short,
        "managed_s": managed,
        "shared": held_share * managed,
        "share_unused": np.maximum(held_share - usage, 0) * managed,
        "limit": np.where(limited, owner, 0),
        "limit_unused": np.where(limited, np.maximum(owner - usage, 0), 0),
        "beyond_limit": np.maximum(usage - owner, 0),
        "short_with_room_s": short & (held_ceiling > 1.1 * owner),
        "above_ceiling_s": managed & (usage > 1.05 * held_ceiling),
    }.items():
        totals[key] += np.nansum(values * seconds, 0)
    totals["share_changes"] += (managed & (share != held_share)).sum(0)
    totals["ceiling_changes"] += (managed & (ceiling != held_ceiling)).sum(0)

    instance.service_class, instance.owner_limit = rows.service_class, owner[-1].copy()
    instance.peak, instance.last = np.fmax(instance.peak, np.fmax.reduce(usage)), table[-1:].copy()
    instance.pool_cores = float(np.fmax.reduce(pool[:, CPU], initial=instance.pool_cores))
    cores = usage[:, CPU][np.isfinite(usage[:, CPU])]
    instance.cpu_bins.update(np.ceil(np.log(np.maximum(cores, 1e-4)) / _BIN).astype(int).tolist())

    figures[1:3] = np.where(managed, share, np.nan), np.where(managed, ceiling, np.nan)
    buckets = np.clip(np.round((rows.time_s - summary.start_s) / summary.bucket_s), 0, _BUCKETS)
    starts = np.flatnonzero(np.diff(buckets, prepend=-1))
    known = np.isfinite(stacked := np.stack(figures, 1))
    sums, counts = (np.add.reduceat(v, starts) for v in (np.where(known, stacked, 0), 1.0 * known))
    instance.pieces.append((buckets[starts], sums, counts, np.fmax.reduceat(usage, starts)))
