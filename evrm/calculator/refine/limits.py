"""A limit that stays the owner's, but for a raise on evidence: a container's memory limit."""

import numpy as np

from evrm.calculator.refine.space import Space
from evrm.core.state import Array

NEAR_LIMIT = 0.8  # use above this part of a limit is evidence for a raise
_RAISE_MARGIN = 1.2  # a raise goes this far beyond the need, so that raises are few
_KILL_RAISE = 1.5
_HIGH_PRESSURE = 0.5


def limit_needed(space: Space, usage: Array) -> Array:
    """The limit below which use counts as nearing it."""
    return usage / NEAR_LIMIT + space.growth


def raised_limit(space: Space, usage: Array) -> Array:
    """The limit after a raise for use that nears it, or for stalls and kills."""
    now, owner = space.ceiling, space.state.owner_limit[space.row]
    need, stalled = limit_needed(space, usage), space.state.pressure[space.row] >= _HIGH_PRESSURE
    with_margin = np.maximum(need * _RAISE_MARGIN, np.where(stalled, now * _KILL_RAISE, 0))
    target = np.minimum(space.round_up(with_margin), space.maximum)
    raised = np.where((need > now) | stalled, np.maximum(now, target), now)
    return np.maximum(raised, np.where(owner < np.inf, owner, 0))


def returned_limit(space: Space, usage: Array, peak: Array) -> Array:
    """The limit after a step back towards the owner's, where recent use leaves room for one."""
    now, owner = space.ceiling, space.state.owner_limit[space.row]
    need = np.maximum(limit_needed(space, usage), peak / NEAR_LIMIT)
    lower = np.maximum(owner, space.round_down(now * (1 - space.settings.memory_shrink_step)))
    safe = (lower >= need * _RAISE_MARGIN) | ((lower == owner) & (need < owner))
    safe &= (space.state.pressure[space.row] < _HIGH_PRESSURE) & ~space.state.grow_only[space.row]
    return np.where(safe, np.minimum(lower, now), now)
