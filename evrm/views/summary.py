"""A recording boiled down to totals and curves, one piece at a time."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import numpy as np

from evrm.core.errors import EvrmError
from evrm.core.resources import CPU, MEMORY, MIB, Resource
from evrm.core.state import Array, Ints, Layout
from evrm.telemetry.recording import Event, Recording, Rows
from evrm.telemetry.store import start_of
from evrm.views.latency import total_targets
from evrm.views.memory import group_kills
from evrm.views.moments import show_moment

SHORT_FROM = 0.1  # the pressure at which an instance counts as short
_CURVES = ("usage", "share", "ceiling", "owner_limit", "pool", "pressure")
_BUCKETS = 300
_LONGEST_TICK_S = 60.0
_BIN_RATIO = 1.02


class Totals(dict[str, float]):
    """Seconds, amounts times seconds, and counts. What is absent is 0."""

    def __missing__(self, key: str) -> float:
        return 0.0

    def add(self, *others: Mapping[str, float]) -> "Totals":
        for other in others:
            self.update({key: self[key] + amount for key, amount in other.items()})
        return self

    def ratio(self, part: str, whole: str) -> float:
        return self[part] / self[whole] if self[whole] else math.nan

    def figures(self) -> dict[str, float]:
        return {
            "unused_limit_ratio": self.ratio("limit_unused", "limit"),
            "unused_share_ratio": self.ratio("share_unused", "shared"),
            "short_ratio": self.ratio("short_s", "seconds"),
            "short_with_room_ratio": self.ratio("short_with_room_s", "short_s"),
            "above_ceiling_ratio": self.ratio("above_ceiling_s", "managed_s"),
            "beyond_limit_ratio": self.ratio("beyond_limit", "used"),
            "share_changes": self["share_changes"],
            "ceiling_changes": self["ceiling_changes"],
        }


@dataclass
class Use:
    """One instance's use of one resource."""

    by_mode: dict[str, Totals] = field(default_factory=lambda: defaultdict(Totals))
    peak: float = math.nan
    owner_limit: float = math.inf
    largest_pool: float = 0.0
    histogram: Counter[float] = field(default_factory=Counter)  # ticks, by each bin's upper edge
    # Per piece read: its buckets, and for each the curves' sums, their counts and the peak.
    pieces: list[tuple[Ints, Array, Array, Array]] = field(default_factory=list)

    @property
    def totals(self) -> Totals:
        return Totals().add(*self.by_mode.values())

    def quantile(self, part: float) -> float:
        """Of a rate. Too high by 2% at most."""
        left = part * self.histogram.total()
        for edge, count in sorted(self.histogram.items()):
            if (left := left - count) <= 0:
                return min(edge, self.peak)
        return math.nan

    def curves(self) -> dict[str, Array]:
        """For each bucket: the means, the peak use and the count of ticks; NaN for none."""
        sums, counts = np.zeros((2, _BUCKETS + 1, len(_CURVES)))
        peaks = np.full(_BUCKETS + 1, np.nan)
        for buckets, piece_sums, piece_counts, piece_peaks in self.pieces:
            np.add.at(sums, buckets, piece_sums)
            np.add.at(counts, buckets, piece_counts)
            np.fmax.at(peaks, buckets, piece_peaks)
        means = dict(zip(_CURVES, (sums / np.where(counts > 0, counts, np.nan)).T, strict=True))
        return means | {"peak": peaks, "ticks": counts[:, _CURVES.index("pool")]}


@dataclass
class InstanceSummary:
    name: str
    backend: str
    service_class: str = ""
    uses: dict[Resource, Use] = field(default_factory=lambda: defaultdict(Use))
    last_row: dict[Layout, Array] = field(default_factory=dict)  # time, shares and ceilings

    def use(self, resource: Resource) -> Use:
        """Empty for a resource that the host did not have while the instance ran."""
        return self.uses.get(resource) or Use()

    @property
    def in_use(self) -> list[Resource]:
        """CPU and memory, and whatever else it used more than a trickle of."""
        layout = Layout(self.uses)
        return [r for r in layout if r in (CPU, MEMORY) or self.use(r).peak > r.kind.floor / 100]


@dataclass
class Summary:
    start_s: float
    end_s: float
    tick_s: float
    instances: list[InstanceSummary] = field(default_factory=list)
    policies: set[str] = field(default_factory=set)
    kills: list[Event] = field(default_factory=list)  # by instance and cause
    targets: list[Event] = field(default_factory=list)  # by instance and latency target
    damaged: list[str] = field(default_factory=list)

    @property
    def span_s(self) -> float:
        return self.end_s - self.start_s

    @property
    def bucket_s(self) -> float:
        # Wider than a tick, so that jitter leaves no bucket empty.
        return max(self.span_s / _BUCKETS, 2 * self.tick_s)

    @property
    def bucket_times_s(self) -> Array:
        return np.minimum(self.start_s + np.arange(_BUCKETS + 1) * self.bucket_s, self.end_s)

    @property
    def modes(self) -> list[str]:
        return sorted({mode for instance in self.instances for mode in instance.use(CPU).by_mode})

    @property
    def layout(self) -> Layout:
        """Every resource that the host had at some time."""
        return Layout({resource for instance in self.instances for resource in instance.uses})

    @property
    def in_use(self) -> list[Resource]:
        used = {resource for instance in self.instances for resource in instance.in_use}
        return [resource for resource in self.layout if resource in used]

    def figures(self, mode: str) -> dict[Resource, dict[str, float]]:
        totals = {resource: Totals() for resource in self.layout}
        for resource, use in (pair for each in self.instances for pair in each.uses.items()):
            totals[resource].add(use.by_mode.get(mode, {}))
        return {resource: summed.figures() for resource, summed in totals.items()}

    def curves(self, resource: Resource) -> dict[str, Array]:
        """Summed one instance at a time: a host with much churn has recorded many thousands."""
        sums = {key: np.full(_BUCKETS + 1, np.nan) for key in ("usage", "share", "owner_limit")}
        most_ticks, pool = np.ones(_BUCKETS + 1), np.zeros(_BUCKETS + 1)
        for instance in self.instances:
            own = instance.use(resource).curves()
            most_ticks, pool = np.maximum(most_ticks, own["ticks"]), np.fmax(pool, own["pool"])
            for key, so_far in sums.items():
                # One that ran for a part of a bucket counts for that part.
                part = own[key] * own["ticks"]
                np.copyto(so_far, np.fmax(so_far, 0) + part, where=~np.isnan(part))
        means = {key: summed / most_ticks for key, summed in sums.items()}
        return means | {"pool": np.where(pool > 0, pool, np.nan)}


def summarise(
    recording: Recording,
    since_s: float,
    until_s: float,
    match: str,
    progress: Callable[[str, int, int], None],
) -> Summary:
    stamps = recording.covering(since_s, until_s)
    summary = Summary(*_span(recording, stamps, since_s, until_s))
    found: dict[tuple[str, str], InstanceSummary] = {}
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
    summary.instances = sorted(found.values(), key=lambda i: (-i.use(CPU).totals["used"], i.name))
    events = recording.of_kinds(["oom_kill", "memory", "latency"], since_s, until_s)
    _add_events(summary, (event for event in events if fnmatchcase(event["instance"], match)))
    summary.damaged = sorted(recording.damaged)
    return summary


def _add_events(summary: Summary, events: Iterable[Event]) -> None:
    kills, latencies = [], []
    uses = {(each.name, each.backend): each.use(MEMORY) for each in summary.instances}
    for event in events:
        if event["kind"] == "oom_kill":
            kills.append(event)
        elif event["kind"] == "latency":
            latencies.append(event)
        elif event["offloaded"] and (use := uses.get((event["instance"], event["backend"]))):
            # Without EVRM it would all be in memory, so a fixed limit must hold it.
            use.peak = max(use.peak, event["need"] + event["cache"] + event["offloaded"])
    summary.kills, summary.targets = group_kills(kills), total_targets(latencies)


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
    totals = _totals(instance, rows, summary.tick_s)
    curves = {key: rows.of(key) for key in _CURVES}
    managed = rows.of("managed") > 0
    curves["share"] = np.where(managed, curves["share"], np.nan)
    curves["ceiling"] = np.where(managed | rows.layout.queued.T, curves["ceiling"], np.nan)
    buckets = np.clip(np.round((rows.time_s - summary.start_s) / summary.bucket_s), 0, _BUCKETS)
    starts = np.flatnonzero(np.diff(buckets, prepend=-1))
    known = np.isfinite(stacked := np.stack(list(curves.values()), 2))
    sums, counts = (np.add.reduceat(v, starts) for v in (np.where(known, stacked, 0), 1.0 * known))
    filled, peaks = buckets[starts].astype(int), np.fmax.reduceat(curves["usage"], starts)

    instance.service_class = rows.service_class
    for at, resource in enumerate(rows.layout):
        use, usage = instance.uses[resource], curves["usage"][:, at]
        use.by_mode[rows.mode].add({key: amounts[at] for key, amounts in totals.items()})
        use.pieces.append((filled, sums[:, at], counts[:, at], peaks[:, at]))
        use.peak = float(np.fmax.reduce(usage, initial=use.peak))
        use.owner_limit = float(curves["owner_limit"][-1, at])
        use.largest_pool = float(np.fmax.reduce(curves["pool"][:, at], initial=use.largest_pool))
        if not resource.kind.space:
            amounts = np.maximum(usage[np.isfinite(usage)], resource.kind.floor / 100)
            edges = _BIN_RATIO ** np.ceil(np.log(amounts) / math.log(_BIN_RATIO))
            use.histogram.update(edges.tolist())


def _totals(instance: InstanceSummary, rows: Rows, tick_s: float) -> dict[str, list[float]]:
    """What these rows add to each total, for each resource."""
    usage, share, ceiling, owner_limit, _, pressure = map(rows.of, _CURVES)
    table = np.column_stack([rows.time_s, share, ceiling])
    before = np.vstack([instance.last_row.get(rows.layout, table[0]), table[:-1]])
    instance.last_row = {rows.layout: table[-1].copy()}
    # A row stands for the time since the one before, unless that is a gap in the recording.
    steps_s = rows.time_s - before[:, 0]
    typical_s = min(np.median(steps_s), _LONGEST_TICK_S) if len(steps_s) > 2 else tick_s
    unbroken = (steps_s > 0) & (steps_s <= 3 * typical_s)
    seconds = np.where(unbroken, steps_s, typical_s)[:, None] * ~np.isnan(usage)
    # Use is judged against the share and ceiling that held while it was measured.
    held_share, held_ceiling = np.hsplit(np.where(unbroken[:, None], before, table)[:, 1:], 2)
    managed, short = rows.of("managed") > 0, pressure >= SHORT_FROM
    limit = np.where(np.isfinite(owner_limit), owner_limit, 0)
    per_second = {
        "seconds": 1.0,
        "used": usage,
        "short_s": short,
        "managed_s": managed,
        "shared": held_share * managed,
        "share_unused": np.maximum(held_share - usage, 0) * managed,
        "limit": limit,
        "limit_unused": np.maximum(limit - usage, 0),
        "beyond_limit": np.maximum(usage - owner_limit, 0),
        "short_with_room_s": short & (held_ceiling > 1.1 * owner_limit),
        "above_ceiling_s": managed & (usage > 1.05 * held_ceiling),
    }
    per_row = {key: values * seconds for key, values in per_second.items()}
    per_row["share_changes"] = managed & (share != held_share)
    per_row["ceiling_changes"] = managed & (ceiling != held_ceiling)
    return {key: np.nansum(values, 0).tolist() for key, values in per_row.items()}
