"""What the calculator keeps for one instance, beside its arrays."""

import math
from dataclasses import dataclass, field
from itertools import compress

from evrm.calculator.raises import Raises
from evrm.calculator.standing import Standing
from evrm.core.contracts import Target
from evrm.core.latency import LatencyStatus
from evrm.core.observation import Figures, Observation
from evrm.core.resources import CLASSES, CPU, MEMORY, STANDARD, Resource
from evrm.core.state import Array, Layout

_REPAID = 0.97  # of its owner's limit


@dataclass(eq=False, slots=True)
class Seat:
    seen: Observation  # at the last tick
    slot: int = 0  # in the arrays
    standing: Standing = field(default_factory=Standing)
    raises: Raises = field(default_factory=Raises)  # of its balloon
    reasons: dict[Resource, str] = field(default_factory=dict)  # for the last change of each
    targeted: list[bool] = field(default_factory=list)  # by row: whether it has a target
    rank: int = STANDARD  # its class, or `latency` if pinning was refused
    cpus: tuple[int, ...] | None = None
    pin_refusal: str | None = None
    weight: float = 1.0  # CPU weight as a multiple of its owner's
    idle: bool = False  # see `Target.idle`
    needs_quota: bool = True  # False where weights alone divide the CPUs
    borrows: bool = False  # it needs more memory than its owner's limit, or is about to
    streams: dict[Resource, float] = field(default_factory=dict)  # see `Target.largest_stream`
    latency: LatencyStatus | None = None  # at the last tick
    beyond_help: bool = False  # no CPU that the guard could give before the next tick would help
    # Most instances stay as they are, so these are kept with all that they were made from.
    columns: tuple[object, Array] | None = None  # its part of the arrays that no figure changes
    _target: tuple[object, Target] | None = None

    def note_figures(self, layout: Layout, fresh: list[bool]) -> None:
        """A resource gets its first target once it has figures, and keeps one when they stop."""
        if self.seen.restarted or not self.targeted:
            self.targeted = fresh
        elif fresh != self.targeted:
            rows = zip(layout, fresh, self.targeted, strict=True)
            self.targeted = [now or (was and r not in self.seen.left_alone) for r, now, was in rows]

    def note_need(self, figures: Figures, horizon_s: float) -> bool:
        """Whether it has begun or ceased to borrow. An unknown need changes nothing."""
        limit_bytes = self.seen.owner.memory_bytes * (_REPAID if self.borrows else 1)
        coming_bytes = figures.parts.need_bytes + figures.growth_bytes_s * horizon_s
        before = self.borrows
        self.borrows = before if math.isnan(coming_bytes) else coming_bytes > limit_bytes
        return self.borrows != before

    def target(
        self, layout: Layout, share: list[float], ceiling: list[float], cpus: tuple[int, ...] | None
    ) -> Target:
        """The same object for as long as nothing in it changes."""
        first_victim = self.borrows and ceiling[MEMORY] > self.seen.owner.memory_bytes
        self._follow_streams(layout, ceiling)
        rest = (
            self.rank,
            self.weight,
            cpus,
            self.needs_quota,
            first_victim,
            self.idle,
            self.streams,
            self.seen.weighted,
        )
        sources = share, ceiling, self.targeted, rest
        if not self._target or self._target[0] != sources:
            shares, ceilings = (
                dict(compress(zip(layout, amounts, strict=True), self.targeted))
                for amounts in (share, ceiling)
            )
            self._target = sources, Target(shares, ceilings, *rest)
        return self._target[1]

    def _follow_streams(self, layout: Layout, ceiling: list[float]) -> None:
        """Only under a cap of ours, and in coarse steps, since each move is a write."""
        before, seen, self.streams = self.streams, self.seen, {}
        for resource, cap in (
            (layout[row], ceiling[row]) for pair in layout.disk_rows for row in pair
        ):
            if cap < seen.owner.ceiling(resource):
                last = before.get(resource, 1.0)
                part = seen.figures.largest_stream.get(resource, last)
                self.streams[resource] = round(part, 1) if abs(part - last) > 0.09 else last

    @property
    def used_cores(self) -> float:
        """When a tick is too late to have a rate, its use as last known."""
        known = self.seen.figures.usage[CPU], self.standing.recent_cores
        return next((cores for cores in known if cores >= 0), 0.0)

    @property
    def weight_reason(self) -> str:
        causes = [f"class {CLASSES[self.rank]}"] * (self.rank != STANDARD)
        causes += ["giving way at once for a latency target"] * self.idle
        causes += ["favoured for staying under its fair part"] * self.standing.favoured
        if causes or self.weight == 1:
            return ", ".join(causes) or "as its owner set it"
        return "to win its min" if self.weight > 1 else "giving way to busy higher classes"
