"""Ceilings for CPU and bandwidth."""

import numpy as np

from evrm.calculator.decision import Reason, Refinement, Trail
from evrm.calculator.fitting import fit
from evrm.calculator.state import COMPRESSIBLE, KERNEL_LENDS, Array, HostState, Mask, total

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
    changeable = free & COMPRESSIBLE
    if settings.lend_spare:
        reason, ceiling = Reason.LENT, _lent(share, base, maximum, state)
        if state.yields_cpu is not None:
            ceiling = np.where(state.yields_cpu, maximum, ceiling)
    else:
        reason, ceiling = Reason.FOLLOWS_SHARE, share
    ceiling = np.where(changeable, ceiling, state.ceiling)
    trail = [(reason, ceiling)]
    if state.starting.any():
        trail.append((Reason.STARTING, np.where(changeable & state.starting, maximum, ceiling)))
    return trail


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
