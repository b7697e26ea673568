"""Whether EVRM is worth running, and how small a host will do."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from evrm.calculator.policy.protocol import Policy
from evrm.core.resources import BEST_EFFORT, CPU, GIB, MEMORY, MIB, Resource, show
from evrm.core.snapshot import finite
from evrm.core.state import Array, Mask
from evrm.views.advice.replay import RESERVE_BYTES, Load, claimed, late_part, risks
from evrm.views.moments import show_count, show_names, show_span
from evrm.views.summary import SHORT_FROM, InstanceSummary, Summary
from evrm.views.timeline import Course, summed

LATE_PART = 0.01  # of any instance's work
SHORT_PART = 0.01  # of its time
LEAST_S, LEAST_STEPS = 30.0, 3
# The rest is spare, since a step hides its bursts, and the same work does not always cost the same.
USABLE = {CPU: 0.8, MEMORY: 0.9}
_WORTH_IT = 1.25  # fixed limits need this many times as much
_FULL = 0.9  # of the host, or of a limit
_SIZES = 8
_QUEUEING_STEP_S = 15.0
_DAY_S = 86_400


class Sizes(NamedTuple):
    fits: float
    fixed: float
    today: float  # NaN if unknown
    risks: dict[float, float]  # the worst instance's, by size
    on_time: dict[str, float]  # at `fits`, by instance


@dataclass
class Verdict:
    summary: Summary
    prices: Mapping[Resource, float]  # of a core, and of a GiB
    sizes: dict[Resource, Sizes] = field(default_factory=dict)
    short: list[tuple[InstanceSummary, Resource, float]] = field(default_factory=list)

    @property
    def sees_shortage(self) -> bool:
        """Whether the history would have shown one."""
        summary = self.summary
        whole_host = next(iter(self.sizes), None) in summary.host and not summary.left_out
        return whole_host or any(instance.has_pressure for instance in summary.instances)

    @property
    def needed(self) -> bool | None:
        if not self.sizes:
            return None
        if self.short or self.sees_shortage:
            return bool(self.short)
        return any(each.fixed >= _WORTH_IT * each.fits for each in self.sizes.values())

    def amounts(self, key: str) -> dict[Resource, float]:
        found = {resource: getattr(each, key) for resource, each in self.sizes.items()}
        return {resource: amount for resource, amount in found.items() if math.isfinite(amount)}

    def cost(self, key: str) -> float:
        """NaN unless every resource that has a price has an amount."""
        amounts, units = self.amounts(key), {CPU: 1, MEMORY: GIB}
        priced = [r for r in self.prices if r in self.sizes]
        costs = [amounts.get(r, math.nan) / units[r] * self.prices[r] for r in priced]
        return sum(costs) if costs else math.nan

    @property
    def headline(self) -> str:
        if not self.sizes:
            return "This history is too short for a verdict. Give it minutes, and better a week."
        fits, fixed, today = (_show(self.amounts(key)) for key in ("fits", "fixed", "today"))
        sizes = f"fits in {fits} with EVRM, against {fixed} with right-sized fixed limits"
        sizes += f" and {today} today" * bool(today)
        if self.needed:
            return f"This {sizes}."
        why = "nothing is short today" if self.sees_shortage else "fixed limits do about as well"
        return f"You do not need EVRM here: {why}. This {sizes}."

    def details(self) -> Iterator[str]:
        if not self.sizes:
            return
        if math.isfinite(cost := self.cost("fits")):
            today = f" and {self.cost('today'):,.2f} today" * math.isfinite(self.cost("today"))
            yield f"At your prices that is {cost:,.2f}, against {self.cost('fixed'):,.2f}{today}."
        promises = {
            CPU: f"all but best-effort instances get {1 - LATE_PART:.0%} of their CPU work done"
            " within a second",
            MEMORY: "all memory fits",
        }
        yield (
            f"At the size with EVRM, {' and '.join(promises[r] for r in self.sizes)}. Add what the"
            " host itself needs. With no limits at all it fits in about as much, but nothing"
            " protects one instance from another."
        )
        for resource, size in self.summary.host.items():
            if resource in self.sizes and self.sizes[resource].fits > size:
                yield f"Today's host has too little {resource} for that, even with EVRM."
        if self.short:
            each = [
                f"{i.name} ({r}, {f'{part:.0%} of its time' if part else 'an OOM kill'})"
                for i, r, part in self.short
            ]
            yield f"Short today: {show_names(each, 3)}."

    @property
    def basis(self) -> str:
        summary = self.summary
        instances = show_count(len(summary.instances), "instance")
        span, step = show_span(summary.covered_s), show_span(summary.step_s)
        return f"It rests on {span} of {instances}, in steps of {step}."

    def unknowns(self) -> Iterator[str]:
        summary = self.summary
        if summary.covered_s < 7 * _DAY_S:
            period = "day" if summary.covered_s < _DAY_S else "week"
            yield f"It has not seen a whole {period}, so it may have missed your busiest time."
        spare = " and ".join(f"{1 - USABLE[r]:.0%} of the {r}" for r in self.sizes)
        if spare:
            yield f"It cannot see bursts within a step, and keeps {spare} spare for them."
        for resource in (r for r in (CPU, MEMORY) if self.sizes and r not in self.sizes):
            yield f"The history has no figures for {resource}."
        if self.short:
            yield "An instance that was short wanted more than it got, and nobody knows how much."
        elif not self.sees_shortage:
            yield "It cannot tell whether anything was short; give today's size with --host."
        if MEMORY in self.sizes and self.sizes[MEMORY].fits <= MIB:
            yield 'Memory is under 1 MiB in all. If the unit is missing, title it "memory (MiB)".'
        if summary.left_out:
            yield f"It leaves out {show_count(len(summary.left_out), 'instance')} by --match."
        if len(summary.hosts) > 1:
            yield f"It treats {len(summary.hosts)} hosts as one; choose one with --selector."
        yield "It assumes cores as fast as today's, and leaves out disks, bandwidth and idle cache."

    def to_json(self) -> dict[str, Any]:
        keys = ("fits", "fixed", "today")
        return {
            "text": self.headline,
            "needed": self.needed,
            **{key: {r: self.amounts(key).get(r) for r in self.sizes} for key in keys},
            "cost": {key: finite(self.cost(key)) for key in keys},
            "on_time": self.sizes[CPU].on_time if CPU in self.sizes else {},
            "risk": {
                resource: [{"size": size, "risk": risk} for size, risk in each.risks.items()]
                for resource, each in self.sizes.items()
            },
            "short": [{"name": i.name, "resource": r, "ratio": part} for i, r, part in self.short],
            "history_s": self.summary.covered_s,
            "step_s": self.summary.step_s,
            "unknowns": list(self.unknowns()),
        }


def judge(
    summary: Summary,
    policy: Policy,
    prices: Mapping[Resource, float],
    progress: Callable[[str, int, int], None],
) -> Verdict:
    verdict = Verdict(summary, prices)
    if summary.covered_s < max(LEAST_S, LEAST_STEPS * summary.step_s):
        return verdict
    for done, resource in enumerate((CPU, MEMORY)):
        if instances := [i for i in summary.instances if i.use(resource).course.usage.size]:
            progress("replaying", done, 2)
            verdict.sizes[resource] = _size(summary, resource, instances, policy)
    for resource in summary.in_use:
        if not resource.kind.queued:  # whoever uses a disk waits for it
            parts = ((i, float(np.mean(short))) for i, short in short_steps(summary, resource))
            verdict.short += ((i, resource, part) for i, part in parts if part > SHORT_PART)
    killed = {kills["instance"] for kills in summary.kills}
    killed -= {instance.name for instance, resource, _ in verdict.short if resource == MEMORY}
    verdict.short += ((i, MEMORY, 0.0) for i in summary.instances if i.name in killed)
    verdict.short.sort(key=lambda found: -found[2])
    return verdict


def short_steps(summary: Summary, resource: Resource) -> Iterator[tuple[InstanceSummary, Mask]]:
    """For each instance and step of its course: whether it was under pressure, or the host full."""
    courses = [(i, i.use(resource).course) for i in summary.instances]
    size = summary.host.get(resource, math.inf)
    full = summed((course for _, course in courses), summary.steps) >= _FULL * size
    for instance, course in courses:
        if course.usage.size:
            active = course.usage >= resource.kind.floor
            yield instance, (course.pressure >= SHORT_FROM) | (full[course.span] & active)


def _size(
    summary: Summary, resource: Resource, instances: list[InstanceSummary], policy: Policy
) -> Sizes:
    loads = [Load(i.use(resource).course, i.rank, i.is_guest) for i in instances]
    usable, allowed = USABLE[resource], 0 if resource.kind.space else LATE_PART
    total = summed((load.course for load in loads), summary.steps)
    # Best-effort work may wait, but has to get done.
    mean = float(total.sum()) / max(int(np.count_nonzero(total)), 1) / usable
    top = _round_up(resource, max(float(claimed(resource, loads).max()) / usable, mean))
    tried: dict[float, Array] = {}

    def smallest_that_holds(low: float, high: float) -> float:
        sizes = sorted(
            {_round_up(resource, s) for s in np.geomspace(low, high, _SIZES)} - tried.keys()
        )
        if sizes:
            found = risks(resource, loads, usable * np.array(sizes), summary.step_s, policy)
            tried.update(zip(sizes, found, strict=True))
        failed = max((size for size, risk in tried.items() if risk.max() > allowed), default=0)
        return min((size for size in tried if size > failed and size >= mean), default=top)

    fits = smallest_that_holds(max(min(0.7 * mean, top / 2), top / 20), top)
    if not resource.kind.space:  # which fits only at the top
        fits = smallest_that_holds(max((s for s in tried if s < fits), default=fits), fits)
    names = (instance.name for instance in instances)
    return Sizes(
        fits,
        _round_up(resource, _fixed(resource, loads, summary) / usable),
        _today(summary, resource, instances),
        {size: float(tried[size].max()) for size in sorted(tried)},
        dict(zip(names, (1 - tried[fits]).tolist(), strict=True)),
    )


def _fixed(resource: Resource, loads: list[Load], summary: Summary) -> float:
    """Each gets a part of its own, for the same service and with the same spare as under EVRM."""

    def own(load: Load) -> float:
        if resource.kind.space:
            return float(load.course.known.max()) + RESERVE_BYTES * load.guest
        if load.rank == BEST_EFFORT:
            return float(load.course.known.mean())
        return _least_quota(load.course.known.astype(float), summary.step_s)

    return _most_at_once([load.course for load in loads], map(own, loads), summary.steps)


def _least_quota(cores: Array, step_s: float) -> float:
    """That under which no more work is late than may be."""
    allowed, falling = LATE_PART * cores.sum(), np.sort(cores)[::-1]
    low, high = float(cores.mean()), float(falling[np.searchsorted(np.cumsum(falling), allowed)])
    # Up to there, the steps that pass it are few enough. Below, short steps can still queue.
    while step_s <= _QUEUEING_STEP_S and high > 1.01 * low:
        quota = (low + high) / 2
        owed = np.append(0, np.cumsum(cores - quota))
        waits_s = (owed - np.minimum.accumulate(owed)) * step_s / quota
        holds = cores @ late_part(waits_s[:-1], waits_s[1:]) <= allowed
        low, high = (low, quota) if holds else (quota, high)
    return high


def _today(summary: Summary, resource: Resource, instances: list[InstanceSummary]) -> float:
    """The host, or else the owners' limits if everybody has one."""
    uses = [instance.use(resource) for instance in instances]
    limits = [use.owner_limit for use in uses]
    if resource in summary.host or not all(map(math.isfinite, limits)):
        return summary.host.get(resource, math.nan)
    return _most_at_once([use.course for use in uses], limits, summary.steps)


def _most_at_once(courses: list[Course], amounts: Iterable[float], steps: int) -> float:
    total = np.zeros(steps)
    for course, amount in zip(courses, amounts, strict=True):
        total[course.span] += amount * ~np.isnan(course.usage)
    return float(total.max())


def _round_up(resource: Resource, amount: float) -> float:
    """To two digits."""
    unit, least = (1, 0.05) if resource == CPU else (GIB if amount > 990 * MIB else MIB, MIB)
    count = max(amount, least) / unit
    step = max(10 ** (math.floor(math.log10(count)) - 1), 0.01 if resource == CPU else 0.1)
    return round(math.ceil(count / step - 1e-6) * step, 6) * unit


def _show(amounts: Mapping[Resource, float]) -> str:
    return " and ".join(
        f"{round(amount, 2):g} {'core' if amount == 1 else 'cores'}"
        if r == CPU
        else show(r, amount)
        for r, amount in amounts.items()
    )
