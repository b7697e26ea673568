"""From observations to arrays."""

import math
from collections.abc import Sequence

import numpy as np

from evrm.calculator.seat import Seat
from evrm.calculator.step import first_shares
from evrm.core.observation import Observation
from evrm.core.resources import CPU, EXCLUSIVE, MEMORY, Resource
from evrm.core.state import MEMORY_ROW, Array, HostState, Layout

_DEFAULT_MAX = 2  # of a space, times the owner's limit, so that a leak stays contained


def assemble(seats: Sequence[Seat], layout: Layout, pool: Sequence[float]) -> HostState:
    """One host as it was seen. Its ceilings are the limits in force, and it has no shares yet."""
    state = HostState.empty(1, len(seats), layout)
    state.pool[0, :, 0], state.share[...] = pool, np.nan
    if not seats:
        return state
    seen = [seat.seen for seat in seats]
    terms = np.array([[_terms(seat, resource) for resource in layout] for seat in seats], float)
    managed, grow_only, state.ceiling, state.owner_limit, state.minimum, state.maximum = (
        np.ascontiguousarray(terms.T)[:, None]
    )
    state.managed, state.grow_only = managed > 0, grow_only > 0
    state.usage[0].T[...] = [each.figures.usage for each in seen]
    state.pressure[0].T[...] = [each.figures.pressure for each in seen]
    state.rank[0, 0] = [seat.rank for seat in seats]
    state.starting[0, 0] = [each.starting for each in seen]
    state.growth_bytes_s[0, 0] = [each.figures.growth_bytes_s for each in seen]
    return state


def _terms(seat: Seat, resource: Resource) -> tuple[float, ...]:
    seen = seat.seen
    terms, instance, owners = (
        seen.terms.resources[resource],
        seen.instance,
        seen.owner.ceiling(resource),
    )
    maximum = terms.maximum
    if maximum is None:
        contained = resource.kind.space and not (instance.balloon and resource == MEMORY)
        maximum = _DEFAULT_MAX * owners if contained else math.inf
    maximum = min(maximum, instance.maximums.get(resource, math.inf))
    minimum = max(terms.minimum, instance.minimums.get(resource, 0))
    if seat.cpus and resource == CPU:
        maximum = min(maximum, len(seat.cpus))
        minimum = maximum if seat.rank == EXCLUSIVE else minimum
    managed = not seen.on_hold and resource not in seen.left_alone
    return managed, terms.grow_only, seen.limits.ceiling(resource), owners, minimum, maximum


def carry_on(state: HostState, seats: Sequence[Seat], share: Array, ceiling: Array) -> None:
    """Give `state` the last decision, NaN for newcomers, wherever that decision still stands."""
    reset = np.isnan(ceiling) | np.array([seat.seen.reset for seat in seats], bool)
    in_force, state.ceiling = state.ceiling, np.where(reset, state.ceiling, ceiling)
    state.share = np.where(np.isnan(share), first_shares(state, len(seats)), share)
    rows = {resource: row for row, resource in enumerate(state.layout)}
    for slot, seat in enumerate(seats):
        seen = seat.seen
        for resource in seen.left_alone:
            at = 0, rows[resource], slot
            state.share[at], state.ceiling[at] = _charge(seen, resource, at[1]), in_force[at]
        sample, at = seen.figures.sample, (0, MEMORY.row, slot)
        if not seen.instance.balloon:
            continue
        size_bytes = sample.resident_bytes if sample and sample.resident_bytes > 0 else math.inf
        if MEMORY in seen.left_alone and size_bytes < math.inf:
            state.share[at] = state.ceiling[at] = size_bytes
        elif MEMORY not in seen.left_alone and reset[at] and state.ceiling[at] < math.inf:
            state.share[at] = min(state.ceiling[at], size_bytes)


def _charge(seen: Observation, resource: Resource, row: int) -> float:
    """What the pool pays for a resource that is left alone."""
    usage = seen.figures.usage[row]
    return seen.instance.minimums.get(resource, usage if resource.kind.space and usage > 0 else 0.0)


def add_memory(state: HostState, seats: Sequence[Seat], hard_shrink: bool, dry_run: bool) -> None:
    """Say whose memory ceiling follows the share, and how much each may still hold."""
    ceiling = state.ceiling[MEMORY_ROW]
    balloon = np.array([seat.seen.instance.balloon for seat in seats], bool)
    state.hard_memory = (balloon | hard_shrink) & (ceiling < np.inf)
    held = np.array([_held_bytes(seat) for seat in seats], float)
    held = np.where(dry_run | ~np.isfinite(held), ceiling, held)
    state.held_bytes = np.where(np.isfinite(held), held, 0)


def _held_bytes(seat: Seat) -> float:
    limit_bytes, sample = seat.seen.limits.memory_bytes, seat.seen.figures.sample
    if seat.seen.instance.balloon and sample:
        return seat.raises.held_bytes(sample.resident_bytes, limit_bytes, sample.time_s)
    return limit_bytes
