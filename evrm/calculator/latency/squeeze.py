"""From any demands to safe caps: only on lower classes, the lowest first, and above their least."""

from dataclasses import replace

import numpy as np

from evrm.calculator.history import History
from evrm.calculator.latency.contention import Contention
from evrm.calculator.latency.keeper import Demands
from evrm.calculator.refine.fitting import fit
from evrm.core.state import Array, HostState, total

_DEAD_BAND = 1.15  # each write takes CPU and disk time too
_BINDING = 0.6  # use at this part of a cap shows that it wants more


def squeezed(state: HostState, history: History, seen: Contention, demands: Demands) -> HostState:
    """`state` with the caps, the shares that targets ask for, and what must not be taken."""
    latency = seen.latency
    sized = latency.known & (np.asarray(demands.share) >= 0)
    protected = latency.unknown | latency.missed
    return replace(
        state,
        squeeze=_caps(state, history, seen, demands.budget),
        target_share=np.where(sized, demands.share, np.nan),
        grow_only=state.grow_only | (protected & ~sized),
        offload=state.offload & ~protected,
    )


def _caps(state: HostState, history: History, seen: Contention, budgets: Array) -> Array:
    last = history.kept("squeeze.cap")  # 0 for none
    usage, capped = np.fmax(state.usage, 0), last > 0
    budgets = np.where(seen.latency.has_target & (budgets >= 0), budgets, np.inf)
    caps = np.full_like(usage, np.inf)
    for rank in np.unique(state.rank[(budgets < np.inf).any(1, keepdims=True)]):
        # Of two targets in one class, the one that needs more room is served.
        budget = np.where(state.rank == rank, budgets, np.inf).min(-1, keepdims=True)
        lower = seen.squeezable & (state.rank > rank) & (budget < np.inf)
        budget = np.where(budget < np.inf, budget, 0)
        wanted = (
            np.where(capped & (usage >= _BINDING * last), np.fmax(budget, usage), usage) * lower
        )
        granted = fit([np.minimum(seen.least, wanted), wanted], budget, state.rank)
        # One class is let go when a lower one gets more than its least.
        lowest = np.where(lower & capped & (granted > seen.least), state.rank, 0)
        kept = capped & (state.rank >= lowest.max(-1, keepdims=True))
        cap = np.maximum(granted + np.maximum(budget - total(granted), 0), seen.least)
        caps = np.where(lower & (kept | (granted < usage)), np.minimum(caps, cap), caps)
    steady = (caps < last * _DEAD_BAND) & (caps * _DEAD_BAND > last)
    # One that cannot be changed just now keeps what it has.
    frozen = ~(state.managed | state.uncapped) | np.isnan(state.usage)
    caps, step = np.where(steady | (frozen & capped), last, caps), state.layout.step
    caps = np.maximum(np.round(caps / step) * step, seen.least)
    last[...] = np.where(caps < np.inf, caps, 0)
    return caps
