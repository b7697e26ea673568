"""Ceilings for CPU and bandwidth."""

import numpy as np

from evrm.calculator.decision import Reason, Refinement, Trail
from evrm.calculator.fitting import affordable, fit
from evrm.calculator.state import COMPRESSIBLE, CPU_ROW, KERNEL_LENDS, Array, HostState, Mask, total
from evrm.resources import CPU, TABLE

_IS_CPU = np.arange(len(TABLE))[:, None] == CPU
# An instance that does not need a higher ceiling gets one only when it is this much higher.
_COARSE_STEP = 1.25
_FINE_STEP = 1.08
_LOWERING_STEP = 1.03
_BOUND = 0.9  # use at this part of the ceiling means that the ceiling is what holds it
_CLAIM_MARGIN = 1.1


def compressible_ceilings(
    share: Array, free: Mask, base: Array, maximum: Array, state: HostState, settings: Refinement
) -> Trail:
    """The ceilings after each step. Memory, and what is not `free` to change, stay as they are."""
    changeable, ceiling = free & COMPRESSIBLE, state.ceiling
    trail: Trail = []

    def step(reason: Reason, where: Mask, values: Array) -> Array:
        trail.append((reason, np.where(where, values, ceiling)))
        return trail[-1][1]

    by_weight = np.False_ if state.open_cores is None else _IS_CPU & ~np.isnan(state.open_cores)
    by_quota = changeable & ~by_weight
    if settings.lend_spare:
        ceiling = step(Reason.LENT, by_quota, _lent(share, base, maximum, state))
    else:
        ceiling = step(Reason.FOLLOWS_SHARE, by_quota, share)
    if settings.least_cores:
        least = np.maximum(ceiling, np.minimum(least_cores(state, settings), maximum))
        ceiling = step(Reason.RESPONSIVE, by_quota & _IS_CPU, least)
    if state.starting.any():
        ceiling = step(Reason.STARTING, by_quota & state.starting, maximum)
    if state.open_cores is not None:
        step(Reason.BY_WEIGHT, changeable & by_weight, state.open_cores)
    return trail


def least_cores(state: HostState, settings: Refinement) -> Array:
    """The CPU that keeps an instance responsive, as far as the pool can afford it."""
    active = state.managed[CPU_ROW] & (state.usage[CPU_ROW] >= _BOUND * settings.floors[CPU])
    return affordable(settings.least_cores, state.pool[CPU_ROW], total(active * 1.0))


def _lent(share: Array, base: Array, maximum: Array, state: HostState) -> Array:
    """The share plus all that no instance of the same or a higher class has a claim on."""
    now = np.minimum(state.ceiling, maximum)
    borrowing = state.usage > share
    held_back = borrowing | (state.usage >= _BOUND * now)
    hungry = state.managed & ~KERNEL_LENDS & COMPRESSIBLE & held_back

    # Head-room that goes unused is no claim, or a higher class's margin would starve the rest.
    # Its owner's weight and ceiling still let it take that back at once.
    untouchable = np.minimum(share, np.maximum(base, state.minimum))
    used = np.fmin(np.maximum(state.usage * _CLAIM_MARGIN, untouchable), share)
    # No weight helps against another backend, so one under pressure claims its whole share.
    claim = np.where(hungry | (state.pressure > 0), share, used)
    target = _with_spare(claim, untouchable, state)
    if hungry.any():
        # Those who would really use that head-room have to divide it.
        appetite = np.where(hungry, np.maximum(maximum, claim), claim)
        fed = fit([claim, appetite], state.pool, state.rank)
        target = np.where(hungry, np.maximum(_with_spare(share, untouchable, state), fed), target)
    target = np.minimum(np.maximum(target, share), maximum)

    # A loan that goes unused is not called in: that would rewrite every idle instance whenever
    # one neighbour gets busy, and throttle it when it wakes.
    wanting = (state.pressure > 0) | (state.usage * _COARSE_STEP > now)
    too_high = borrowing & (now > target * _LOWERING_STEP)
    too_low = (now < share) | (now * np.where(wanting, _FINE_STEP, _COARSE_STEP) < target)
    # Nor does a pool that has shrunk a little call in the loans that we made before.
    ours = (state.ceiling != state.owner_limit) & (state.ceiling <= state.maximum)
    lasting = ours & ~held_back & (state.ceiling <= _COARSE_STEP * state.pool)
    kept = np.where(lasting, state.ceiling, now)
    return np.where(KERNEL_LENDS, maximum, np.where(too_high | too_low, target, kept))


def _with_spare(claim: Array, untouchable: Array, state: HostState) -> Array:
    """Each claim, plus what the claims of its own and higher classes leave of the pool."""
    claimed = np.zeros_like(claim)
    for rank in np.flatnonzero(np.bincount(state.rank.ravel())):
        claimed += total(np.where(state.rank <= rank, claim, untouchable)) * (state.rank == rank)
    return claim + np.maximum(state.pool - claimed, 0)
