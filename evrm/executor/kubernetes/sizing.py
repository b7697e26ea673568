"""From the loop's shares and ceilings to requests and limits. No I/O.

The loop moves a share every second, and a resize costs the cluster several writes. So a value
rises at once when it must, and falls only to the highest that was asked for over a while.
"""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from evrm.core.contracts import UNKNOWN, Target
from evrm.core.resources import CPU, MEMORY, MIB, Resource
from evrm.platform.kube.knobs import (
    LIMIT,
    PER_UNIT,
    REQUEST,
    RESOURCE_OF,
    Values,
    all_equal,
    differences,
    shown,
    title,
    whole,
)

ALWAYS = math.inf  # the urgency of a write that the budget may not hold back
CROWDED_S = 5.0  # how long a resource counts as crowded after a pod found no room

_REQUEST_STEP = 1.25  # a request moves by at least this factor
_LIMIT_STEP = 1.1
_SMALLEST_MOVE = {CPU: 20, MEMORY: 8 * MIB}
_THROTTLED = 0.05  # the part of periods from which a limit counts as being in the way
_STARVED, _STARVED_RAISE = 0.2, 2.5
_HEADROOM = 1.25  # of a CPU limit over the share, where the limit cannot be lent for free
_MEMORY_HEADROOM = 1.1  # of a lowered limit over what is resident
_LASTING_S = 3.0  # a request rises for a share that stays up this long
_FIRST_LOOK_S = 10.0
_LONG_LOOK_S = 60.0
_IN_USE = 0.8  # the part of a request from which it counts as being in the way
_BREAK_S = 90.0
_CROWDED_WINDOW_S = 3.0
_REFUSAL_LASTS_S = 300.0


@dataclass(frozen=True)
class Range:
    """A namespace's bounds on one resource of a container."""

    least: float = 0
    most: float = math.inf
    ratio: float = math.inf  # of limit to request
    under_quota: bool = False  # limits count against a quota


@dataclass(slots=True)
class Situation:
    """What, besides the target, decides one container's values."""

    guaranteed: bool = False
    lower_requests: bool = False
    ranges: Mapping[Resource, Range] = field(default_factory=dict)
    room: Mapping[Resource, float] = field(default_factory=dict)  # not yet requested on the node
    crowded: frozenset[Resource] = frozenset()  # resources for which a neighbour is waiting
    memory_limit_fixed: bool = False
    throttle_ratio: float = 0.0
    resident_bytes: float = UNKNOWN
    usage: Mapping[Resource, float] = field(default_factory=dict)  # in cores and bytes


@dataclass(frozen=True)
class Proposal:
    changes: Values
    urgency: float
    no_room: frozenset[Resource]  # resources of which it wanted more than the node has left


class _Peak:
    """The highest value over a trailing window."""

    def __init__(self) -> None:
        self._falling: deque[tuple[float, int]] = deque()

    def push(self, now_s: float, value: int, window_s: float) -> int:
        while self._falling and self._falling[-1][1] <= value:
            self._falling.pop()
        self._falling.append((now_s, value))
        while self._falling[0][0] < now_s - window_s:
            self._falling.popleft()
        return self._falling[0][1]


class Sizer:
    """Follows one container's targets. Call `propose` on every tick."""

    def __init__(self, now_s: float, shrink_after_s: float, inherited: bool = False) -> None:
        self._since_s = self._asked_at_s = now_s
        self._shrink_after_s = shrink_after_s
        self._long_look_s = min(_LONG_LOOK_S, shrink_after_s)
        # A new agent knows less than the one that set the present values.
        self._look_s = self._long_look_s if inherited else min(_FIRST_LOOK_S, shrink_after_s)
        self._peaks = {knob: _Peak() for knob in RESOURCE_OF}
        self._troughs = {resource: _Peak() for resource in REQUEST}
        # Each resource's values, and since when they have stood.
        self._held: dict[Resource, tuple[object, float]] = dict.fromkeys(REQUEST, (None, now_s))
        self._allowed: dict[str, tuple[float, float, float]] = {}  # least, most, until

    def refused(self, changes: Values, now: Values, now_s: float) -> None:
        """The cluster said no. For a while try half the step, so that the retries end."""
        for knob, value in changes.items():
            resource = RESOURCE_OF[knob]
            half = whole(resource, (value + now[knob]) / 2 / PER_UNIT[resource])
            if not _apart(resource, half, now[knob], _LIMIT_STEP):
                half = now[knob]
            least, most = (0, half) if value > now[knob] else (half, math.inf)
            self._allowed[knob] = least, most, now_s + _REFUSAL_LASTS_S

    def propose(
        self, target: Target, original: Values, now: Values, situation: Situation, now_s: float
    ) -> Proposal:
        if now_s - self._asked_at_s > _BREAK_S:  # after a pause, one look says nothing of a peak
            self._held = dict.fromkeys(REQUEST, (None, now_s))
        self._asked_at_s = now_s
        values, no_room = dict(now), set()
        for resource, knob in REQUEST.items():
            if resource not in target.share or not now.keys() & {knob, LIMIT[resource]}:
                continue
            wanted = self._wanted(resource, target, original, now, situation, now_s)
            if differences(wanted, now):
                for each in wanted.keys() & self._allowed.keys():
                    least, most, until_s = self._allowed[each]
                    if now_s < until_s:
                        # A refusal holds a change back; it never moves a value by itself.
                        least, most = min(least, now[each]), max(most, now[each])
                        wanted[each] = int(min(max(wanted[each], least), most))
                if wanted.get(knob, 0) > now.get(knob, 0) + situation.room.get(resource, math.inf):
                    no_room.add(resource)
                values |= _permitted(resource, wanted, now, situation)
        if not situation.guaranteed and all_equal(values) and not all_equal(original):
            values = _kept_burstable(values, now)
        changes = differences(values, now)
        urgency = max((_urgency(k, v, now[k], situation) for k, v in changes.items()), default=0)
        return Proposal(changes, urgency - 0.03 * target.rank, frozenset(no_room))

    def _wanted(
        self,
        r: Resource,
        target: Target,
        original: Values,
        now: Values,
        at: Situation,
        now_s: float,
    ) -> Values:
        watched_s = now_s - self._since_s
        settled = watched_s >= self._look_s  # the loop's first shares are guesses
        # The window grows with what has been seen, so a plainly idle pod is not kept waiting.
        window_s = min(watched_s / 2, self._shrink_after_s)
        if r in at.crowded:
            window_s = min(window_s, _CROWDED_WINDOW_S)
        if (values := (now.get(REQUEST[r]), now.get(LIMIT[r]))) != self._held[r][0]:
            self._held[r] = values, now_s
        may_lower = settled and now_s - self._held[r][1] >= window_s
        share = whole(r, target.share[r])
        peak = self._peaks[REQUEST[r]].push(now_s, share, window_s)
        lasting = -self._troughs[r].push(now_s, -share, _LASTING_S)
        # A policy is generous to a newcomer. That is no reason to take room from the scheduler.
        in_use = at.usage.get(r, 0) * PER_UNIT[r] > _IN_USE * now.get(REQUEST[r], 0)
        if not (settled and (in_use or watched_s >= self._long_look_s)):
            lasting = 0

        wanted = {}
        if limit := now.get(LIMIT[r]):
            owners = original.get(LIMIT[r], limit)
            costly = at.guaranteed or at.ranges.get(r, Range()).under_quota
            ceiling = whole(r, target.ceiling[r]) if target.ceiling[r] < math.inf else limit
            if 0 < ceiling - owners < MIB * (r == MEMORY):  # the owner's own, rounded up
                ceiling = owners
            if r == CPU and costly:
                boost = _STARVED_RAISE * limit * (at.throttle_ratio > _STARVED)
                ceiling = min(ceiling, math.ceil(max(share * _HEADROOM, boost)))
            highest = self._peaks[LIMIT[r]].push(now_s, ceiling, window_s)
            # Quota or room that is given up may be gone when it is wanted back.
            if not at.lower_requests:
                highest = max(highest, owners if costly else original.get(REQUEST[r], 0))
            if _limit_in_the_way(r, limit, ceiling, lasting, at):
                limit = ceiling
            elif may_lower and _limit_can_fall(r, highest, limit, owners, at):
                limit = highest
            wanted[LIMIT[r]] = limit
            if at.guaranteed:
                return wanted | {REQUEST[r]: limit}
        if request := now.get(REQUEST[r]):
            owners = original.get(REQUEST[r], request)
            least = 0 if at.lower_requests else owners
            if r == CPU and not target.needs_quota:  # a weight must not rise with appetite
                share, peak, lasting = (min(value, owners) for value in (share, peak, lasting))
            if lasting > request and _apart(r, lasting, request, _REQUEST_STEP):
                request = share
            elif may_lower and _worth_lowering(r, max(peak, least), request, owners, _REQUEST_STEP):
                request = peak
            wanted[REQUEST[r]] = max(request, least)
        return wanted


def _apart(resource: Resource, one: float, other: float, factor: float) -> bool:
    low, high = sorted((one, other))
    return high >= low * factor and high - low >= _SMALLEST_MOVE[resource]


def _worth_lowering(resource: Resource, value: int, now: int, owners: int, factor: float) -> bool:
    return value < now and (value == owners or _apart(resource, value, now, factor))


def _limit_in_the_way(
    resource: Resource, limit: int, ceiling: int, share: int, at: Situation
) -> bool:
    if resource == MEMORY:
        return ceiling > limit and not at.memory_limit_fixed
    # Spare CPU is lent when it is wanted, not beforehand: most pods never need the write.
    needed = at.throttle_ratio > _THROTTLED or share > limit
    return needed and ceiling > limit and _apart(CPU, ceiling, limit, _LIMIT_STEP)


def _limit_can_fall(resource: Resource, value: int, limit: int, owners: int, at: Situation) -> bool:
    if resource == MEMORY and (
        at.memory_limit_fixed or not value >= at.resident_bytes * _MEMORY_HEADROOM
    ):
        return False
    step = _REQUEST_STEP if at.guaranteed else _LIMIT_STEP
    return _worth_lowering(resource, value, limit, owners, step)


def _permitted(resource: Resource, wanted: Values, now: Values, at: Situation) -> Values:
    """The nearest values that the namespace admits and the node has room for."""
    bounds, knobs = at.ranges.get(resource, Range()), (REQUEST[resource], LIMIT[resource])
    before, limit_before = now.get(knobs[0], 0), now.get(knobs[1], math.inf)
    limit = min(max(wanted.get(knobs[1], math.inf), bounds.least), bounds.most)
    request = max(wanted.get(knobs[0], 0), bounds.least)
    if limit < math.inf:
        request = max(request, math.ceil(limit / bounds.ratio))
    room = max(at.room.get(resource, math.inf), 0)
    if request > before + room:
        worthwhile = _apart(resource, before + room, before, _LIMIT_STEP)
        request = before + room * worthwhile
    request = min(request, limit)
    if at.guaranteed:
        limit = request
    elif request:
        limit = min(limit, request * bounds.ratio)
    # A bound may stop a limit from growing, but is no reason to cut it into what is in use.
    if limit < min(limit_before, wanted.get(knobs[1], 0)):
        return {}
    return {knob: int(v) for knob, v in zip(knobs, (request, limit), strict=True) if knob in now}


def _kept_burstable(values: Values, now: Values) -> Values:
    """Keep one request below its limit: the one that is there now."""
    for resource, knob in REQUEST.items():
        if now[knob] < now[LIMIT[resource]]:
            below = values[knob] - (1 if resource == CPU else MIB)
            return values | {knob: below} if below >= now[knob] else now
    return values


def _urgency(knob: str, value: int, before: int, at: Situation) -> float:
    size = abs(value - before) / max(value, before)
    if value < before:
        return 0.7 if RESOURCE_OF[knob] in at.crowded else 0.2 + 0.2 * size
    if knob == LIMIT[MEMORY]:
        return ALWAYS
    if knob == LIMIT[CPU] and at.throttle_ratio > _THROTTLED:
        return 0.7 + 0.3 * at.throttle_ratio
    return 0.3 + 0.3 * size


def homeward(original: Values, now: Values, at: Situation) -> tuple[Values, list[str]]:
    """The changes that come nearest to the owner's values, and a line for each left different."""
    values = now | {knob: original[knob] for knob in original.keys() & now.keys()}
    reasons = {}
    knob = LIMIT[MEMORY]
    if knob in now and values[knob] < now[knob]:
        if math.isnan(at.resident_bytes):
            values[knob] = now[knob]
            reasons[MEMORY] = "its memory use cannot be read from here; restore on its node"
        elif values[knob] < (safe := whole(MEMORY, at.resident_bytes * _MEMORY_HEADROOM)):
            values[knob] = min(safe, now[knob])
            reasons[MEMORY] = f"{shown(knob, int(at.resident_bytes))} is in use"
    for resource, request in REQUEST.items():
        if request not in now:
            continue
        limit = values.get(LIMIT[resource], math.inf)
        wanted = limit if at.guaranteed else min(values[request], limit)
        values[request] = int(min(wanted, now[request] + max(at.room.get(resource, math.inf), 0)))
        if values[request] < wanted:
            reasons[resource] = "the node has no room left; restore again when it has"
        if at.guaranteed:
            values[LIMIT[resource]] = values[request]
    lines = [
        f"{title(knob)} is {shown(knob, values[knob])}, not {shown(knob, value)}: "
        + reasons.get(RESOURCE_OF[knob], "a request may not exceed its limit")
        for knob, value in differences(original, values).items()
        if knob in values
    ]
    return differences(values, now), lines
