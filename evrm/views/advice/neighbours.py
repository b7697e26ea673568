"""Who hurts whom, and on which resource."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from evrm.core.resources import CPU, Resource, show
from evrm.core.state import Array, Mask
from evrm.views.advice.verdict import SHORT_PART, short_steps
from evrm.views.summary import InstanceSummary, Summary
from evrm.views.timeline import summed

_AT_LIMIT = 0.6  # a quota throttles bursts well before the mean reaches it
_LARGE_PART = 0.25  # of all use while the other is short
_MOST_NAMED = 3
_MOST_VICTIMS = 20  # for each resource


class Harm(NamedTuple):
    victim: InstanceSummary
    resource: Resource
    short_part: float  # of its time
    culprits: list[
        tuple[InstanceSummary, float]
    ]  # with their parts of all use then; none for its own limit

    @property
    def text(self) -> str:
        short = (
            f"{self.victim.name} was short of {self.resource} for {self.short_part:.0%} of its time"
        )
        if not self.culprits:
            limit = show(self.resource, self.victim.use(self.resource).owner_limit)
            return f"{short}, held back by its own limit of {limit}."
        return f"{short}, while {_parts(self.culprits)} of what was used."

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.victim.name,
            "resource": self.resource,
            "short_ratio": self.short_part,
            "by": [{"name": culprit.name, "ratio": part} for culprit, part in self.culprits],
        }


def harms(summary: Summary) -> list[Harm]:
    found = []
    for resource in summary.in_use:
        total = summed((i.use(resource).course for i in summary.instances), summary.steps)
        shorts = sorted(short_steps(summary, resource), key=lambda pair: -pair[1].mean())
        for victim, short in shorts[:_MOST_VICTIMS]:
            if short.mean() > SHORT_PART and (
                harm := _harm(summary, resource, total, victim, short)
            ):
                found.append(harm)
    return sorted(found, key=lambda harm: -harm.short_part)


def peak_texts(summary: Summary) -> Iterator[str]:
    """Who would meet whom on a smaller host."""
    total = summed((i.use(CPU).course for i in summary.instances), summary.steps)
    if len(summary.instances) > 1 and total.any():
        busiest = total >= np.quantile(total[total > 0], 0.95)
        if largest := _users(summary, CPU, total, busiest)[:_MOST_NAMED]:
            yield f"In the busiest twentieth of the time, {_parts(largest)} of the CPU in use."


def _harm(
    summary: Summary, resource: Resource, total: Array, victim: InstanceSummary, short: Mask
) -> Harm | None:
    use, when = victim.use(resource), np.zeros(summary.steps, bool)
    when[use.course.span] = short
    own = float(np.nanmean(use.course.usage[short]))
    if own >= _AT_LIMIT * use.owner_limit:
        return Harm(victim, resource, float(short.mean()), [])
    # One that takes more than its neighbours is not their victim.
    least = max(_LARGE_PART, own / float(total[when].mean() or 1))
    users = _users(summary, resource, total, when)
    culprits = [(user, part) for user, part in users if user is not victim and part > least]
    return Harm(victim, resource, float(short.mean()), culprits[:_MOST_NAMED]) if culprits else None


def _users(
    summary: Summary, resource: Resource, total: Array, when: Mask
) -> list[tuple[InstanceSummary, float]]:
    whole = float(total[when].sum()) or 1.0
    courses = ((instance, instance.use(resource).course) for instance in summary.instances)
    parts = [(i, float(np.nansum(c.usage[when[c.span]], dtype=float)) / whole) for i, c in courses]
    return sorted((pair for pair in parts if pair[1] > 0), key=lambda pair: -pair[1])


def _parts(users: list[tuple[InstanceSummary, float]]) -> str:
    *others, last = (f"{user.name} took {part:.0%}" for user, part in users)
    return f"{', '.join(others)} and {last}" if others else last
