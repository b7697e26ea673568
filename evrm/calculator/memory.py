"""Memory ceilings: the part of refinement that keeps instances alive.

Arrays here are the memory row alone, [hosts, 1, instances].
"""

import numpy as np

from evrm.calculator.decision import Reason, Refinement, Trail
from evrm.calculator.fitting import fit
from evrm.calculator.state import MEMORY_ROW, Array, HostState, Mask, total
from evrm.resources import CLASSES, MEMORY

_NEAR_LIMIT = 0.8  # use above this part of a limit is evidence for a raise
_RAISE_MARGIN = 1.2  # a raise goes this far beyond the need, so that raises are few
_KILL_RAISE = 1.5
_HIGH_PRESSURE = 0.5


def memory_floor(state: HostState, settings: Refinement) -> Array:
    """The least share that is safe: use, plus the reserve and coming growth under a hard limit."""
    margin = settings.reserve_bytes + np.maximum(state.growth_bytes_s, 0) * settings.horizon_s
    return state.usage[MEMORY_ROW] + margin * state.hard_memory


def firm_floor(whole: Array, state: HostState, settings: Refinement) -> Array:
    """The `whole` floor less half the reserve. A hard limit under this is short."""
    return whole - settings.reserve_bytes / 2 * state.hard_memory


def memory_floors(state: HostState, settings: Refinement) -> Array:
    """The floor where the pool cannot hold every reserve, and the whole floor.

    Whole reserves beside a guest that has none left would kill it to spare others a risk. So its
    own class and those below may come down to the firm floor.
    """
    whole, maximum = memory_floor(state, settings), state.maximum[MEMORY_ROW]
    firm = firm_floor(whole, state, settings)
    short = state.ceiling[MEMORY_ROW] < np.minimum(firm, maximum)
    short &= state.hard_memory & state.managed[MEMORY_ROW]
    first = np.where(short, state.rank, len(CLASSES)).min(-1, keepdims=True, initial=len(CLASSES))
    # One whose `max` is below its floor could never grow back.
    return np.array([np.where((state.rank >= first) & (whole <= maximum), firm, whole), whole])


def limit_needed(usage: Array, state: HostState, settings: Refinement) -> Array:
    """The container limit below which use counts as nearing it."""
    need: Array = usage / _NEAR_LIMIT + np.maximum(state.growth_bytes_s, 0) * settings.horizon_s
    return need


def memory_ceilings(
    share: Array, free: Mask, peak: Array, floors: Array, state: HostState, settings: Refinement
) -> Trail:
    """The memory ceilings after each step. `floors` are from `memory_floors`."""
    share, free, pool = share[MEMORY_ROW], free[MEMORY_ROW], state.pool[MEMORY_ROW]
    usage, now = state.usage[MEMORY_ROW], state.ceiling[MEMORY_ROW]
    usage = np.where(np.isnan(usage), state.share[MEMORY_ROW], usage)  # unknown is not free
    maximum, step = state.maximum[MEMORY_ROW], settings.steps[MEMORY]
    limited = now < np.inf
    if not (free & limited).any():
        return [(Reason.NEAR_LIMIT, now)]
    hard = state.hard_memory & free & limited
    soft = ~state.hard_memory & free & limited

    # A short pool or a low `max` stops growth, but never pushes a ceiling down into use.
    floors = np.minimum(np.ceil(floors / step) * step, np.maximum(now, maximum))
    floor, whole_floor = np.where(state.grow_only[MEMORY_ROW], np.maximum(floors, now), floors)
    followed = np.where(hard, np.maximum(share, floor), now)
    raised, returned = _container_limits(usage, peak[MEMORY_ROW], state, settings)
    with_raises = np.where(soft, raised, followed)
    wanted = np.where(soft & (raised == now), returned, with_raises)

    # A claim is what an instance could take without asking. An unlimited container, and under
    # `overcommit` any container, claims only what it uses and what it is being raised by.
    charged = limited & (state.hard_memory | (not settings.overcommit))
    before = np.where(limited, now, 0)
    seen = np.where(charged, np.maximum(before, state.held_bytes), usage)
    change = np.where(limited, wanted, 0) - before
    claim = np.where(charged, before + change, usage + np.maximum(change, 0))
    kept = np.minimum(claim, np.where(hard, floor, np.where(charged, before, usage)))
    reserved = np.where(hard, np.minimum(claim, whole_floor), kept)
    rescue = np.where(hard, reserved, claim)
    withheld = claim - fit([kept, reserved, rescue, claim], pool, state.rank)
    least = np.minimum(wanted, np.where(hard, floor, now))
    fitted = np.where(withheld > 0, np.maximum(_down(wanted - withheld, step), least), wanted)
    # When idle containers' limits are what fills the pool, a shrunken guest could never grow back.
    no_way_back = (total(kept) > pool) & (total(np.where(hard, kept, usage)) <= pool)
    fitted = np.where(hard & no_way_back, np.maximum(fitted, now), fitted)

    growth = np.maximum(np.where(limited, fitted, 0) - before, 0)
    urgent = np.where(hard, np.clip(floor - before, 0, growth), growth)
    # Memory that an instance has not let go of yet is its own to keep.
    own = np.minimum(growth, np.where(charged, seen - before, 0))
    room = np.maximum(pool - total(seen), 0) + total(own)
    granted = fit([own, np.maximum(own, urgent), growth], room, state.rank)
    final = np.where(granted < growth, before + _down(granted, step), fitted)
    return [
        (Reason.FOLLOWS_SHARE, followed),
        (Reason.NEAR_LIMIT, with_raises),
        (Reason.RAISE_RETURNED, wanted),
        (Reason.CLAIMED, fitted),
        (Reason.NOT_FREE, final),
    ]


def _container_limits(
    usage: Array, peak: Array, state: HostState, settings: Refinement
) -> tuple[Array, Array]:
    """A container's limit after a raise on evidence, and after a step back towards the owner's."""
    now, owner = state.ceiling[MEMORY_ROW], state.owner_limit[MEMORY_ROW]
    step = settings.steps[MEMORY]
    need = limit_needed(usage, state, settings)
    pressed = state.pressure[MEMORY_ROW] >= _HIGH_PRESSURE
    need_with_margin = np.maximum(need * _RAISE_MARGIN, np.where(pressed, now * _KILL_RAISE, 0))
    target = np.minimum(np.ceil(need_with_margin / step) * step, state.maximum[MEMORY_ROW])
    raised = np.where((need > now) | pressed, np.maximum(now, target), now)
    raised = np.maximum(raised, np.where(owner < np.inf, owner, 0))

    lower = np.maximum(owner, _down(now * (1 - settings.memory_shrink_step), step))
    safe = (lower >= np.maximum(need, peak / _NEAR_LIMIT) * _RAISE_MARGIN) & ~pressed
    safe |= (lower == owner) & (np.maximum(need, peak / _NEAR_LIMIT) < owner) & ~pressed
    safe &= ~state.grow_only[MEMORY_ROW]
    return raised, np.where(safe, np.minimum(lower, now), now)


def _down(amount: Array, step: float) -> Array:
    rounded: Array = np.floor(amount / step) * step
    return rounded
