"""The price in a short pool. It rises until the proposals fit, so that instances give up their
least useful head-room before fitting has to cut into anybody's use.
"""

import numpy as np

from evrm.calculator.history import History
from evrm.calculator.policy.levels import mean_use
from evrm.core.resources import STANDARD
from evrm.core.state import Array, HostState, total

_GAIN = 3.0  # of the log of the price, for the log of proposals over the pool
_LARGEST_STEP = 2.0
_HIGHEST_MEAN_PRICE, _HIGHEST_PRICE = 0.2, 1.0  # past these it is use that does not fit


def prices(base: Array | float, state: HostState, history: History) -> Array:
    """Each row's price. Only the standard class pays more, and a larger instance most."""
    size = (mean_use(history) + history.layout.tiny) * state.managed
    size *= state.headcount / np.maximum(total(size), history.layout.tiny)  # 1 on average
    raised = base * (1 + (np.exp(history.kept("scarcity")) - 1) * size * (state.rank == STANDARD))
    price: Array = np.minimum(raised, np.maximum(base, _HIGHEST_PRICE))
    return price


def adjust(base: Array | float, proposed: Array, state: HostState, history: History) -> None:
    """Move each pool's scarcity for the next tick. Best-effort work only gets what is left."""
    asked = np.fmin(proposed, np.minimum(state.maximum, state.pool)) * (state.rank <= STANDARD)
    asked = total(np.where(state.managed, asked, state.share))
    excess = np.log((asked + history.layout.tiny) / (state.pool + history.layout.tiny))
    step = np.clip(_GAIN * excess, -_LARGEST_STEP, _LARGEST_STEP)
    scarcity = history.kept("scarcity")
    # It is kept per slot like all else; a new slot's is 0, so the largest is the true one.
    moved = scarcity.max(-1, keepdims=True, initial=0) + step
    scarcity[...] = np.maximum(np.minimum(moved, np.log(_HIGHEST_MEAN_PRICE / base)), 0)
