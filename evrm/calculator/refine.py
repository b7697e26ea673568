"""Action refinement: any proposal in, a safe allocation out."""

import numpy as np

from evrm.calculator.decision import Decision, Reason, Refinement, Trail
from evrm.calculator.fitting import fit
from evrm.calculator.lending import compressible_ceilings, least_cores
from evrm.calculator.memory import memory_ceilings, memory_floors
from evrm.calculator.state import COMPRESSIBLE, CPU_ROW, MEMORY_ROW, Array, HostState, Mask

# Built-in floors together take at most this part of a pool, however many instances there are.
_FLOORS_PART = 0.1


def refine(proposed: Array, state: HostState, peak: Array, settings: Refinement) -> Decision:
    """Turn proposed shares into shares and ceilings that keep every promise.

    `peak` is the highest recent use, which a raised memory limit stays above.
    """
    free = state.managed & ~np.isnan(state.usage)
    step = np.array(settings.steps)[:, None]
    maximum = np.minimum(state.maximum, state.pool)
    base = np.minimum(
        np.array(settings.floors)[:, None], state.pool * _FLOORS_PART / state.headcount
    )
    base = np.minimum(base, maximum)
    if settings.least_cores:  # no ceiling goes under this, so the pool pays for what is used of it
        used = np.minimum(least_cores(state, settings), np.fmax(state.usage[CPU_ROW], 0))
        base[CPU_ROW] = np.clip(used, base[CPU_ROW], maximum[CPU_ROW])
    minimum = np.minimum(np.maximum(state.minimum, base), maximum)
    # Grow-only CPU or bandwidth still yields in a short pool, or one burst would starve the rest.
    floor = np.where(state.grow_only & ~COMPRESSIBLE, np.maximum(minimum, state.share), minimum)
    needed_bytes = memory_floors(state, settings)
    firm = floor.copy()
    firm[MEMORY_ROW], floor[MEMORY_ROW] = np.fmax(floor[MEMORY_ROW], needed_bytes)
    firm, floor = np.minimum(firm, maximum), np.minimum(floor, maximum)

    trail: Trail = []

    def after(reason: Reason, values: Array) -> Array:
        trail.append((reason, values))
        return values

    usable = (proposed >= 0) & (proposed < np.inf)
    want = after(Reason.INVALID, np.where(usable, proposed, state.share))
    asked = want = after(Reason.HELD, np.maximum(want, state.share * _held(state, settings)))
    kept_part = 1 - np.where(COMPRESSIBLE, settings.shrink_step, settings.memory_shrink_step)
    want = after(Reason.SLOW_SHRINK, np.maximum(want, state.share * kept_part))
    want = after(Reason.FLOOR, np.maximum(want, floor))
    want = after(Reason.ROUNDED, np.ceil(np.minimum(want, 2.0**62) / step - 1e-9) * step)
    small = (np.abs(want - state.share) <= settings.dead_band * state.share) & (
        state.share >= floor
    )
    want = after(Reason.DEAD_BAND, np.where(small, state.share, want))
    want = after(Reason.BOUNDS, np.minimum(np.maximum(want, floor), maximum))
    want = after(Reason.UNKNOWN, np.where(free, want, state.share))

    # What slow shrinking keeps beyond the proposal is the first thing given up to a neighbour.
    asked = np.minimum(np.maximum(asked, floor), want)
    tiers = [np.where(free, tier, state.share) for tier in (base, minimum, firm, floor, asked)]
    # Nobody is left with nothing, even when what cannot be changed exceeds the pool.
    bottom = np.minimum(base * state.managed, tiers[0])
    share = fit([bottom, *tiers, want], state.pool, state.rank)
    cut = np.maximum(np.floor(share / step + 1e-9) * step, np.minimum(share, floor))
    share = after(Reason.POOL, np.where(share < want, np.minimum(cut, share), share))

    ceiling_trail = compressible_ceilings(share, free, base, maximum, state, settings)
    ceiling = ceiling_trail[-1][1]
    for reason, ceiling_bytes in memory_ceilings(share, free, peak, needed_bytes, state, settings):
        ceiling = ceiling.copy()
        ceiling[MEMORY_ROW] = ceiling_bytes
        ceiling_trail.append((reason, ceiling))
    share = after(Reason.MEMORY_CEILING, np.where(free, np.minimum(share, ceiling), share))
    return Decision(proposed, share, ceiling, trail, ceiling_trail)


def _held(state: HostState, settings: Refinement) -> Mask:
    short = state.pressure > settings.hold_pressure
    held: Mask = short | state.grow_only | (state.starting & ~COMPRESSIBLE)
    return held
