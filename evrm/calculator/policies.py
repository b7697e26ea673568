"""Policies by name."""

from pathlib import Path

import numpy as np

from evrm.calculator.state import Array, History, HostState, Policy
from evrm.errors import EvrmError
from evrm.resources import Objective


class Threshold:
    """The paper's rule: below the low utilisation give back, above the high one get more."""

    name = "threshold"

    def propose(self, state: HostState, history: History) -> Array:
        used = state.usage / np.maximum(state.share, 1e-9)
        high = (used > 0.8) | (state.pressure > 0.1)
        resized = np.where(high, np.fmax(state.usage, state.share) * 1.5, state.usage / 0.6)
        return np.where(high | (used < 0.4), resized, state.share)


def make_policy(name: str, model: Path | None = None, objective: Objective = "balanced") -> Policy:
    if name == "threshold":
        return Threshold()
    raise EvrmError(f"there is no policy {name!r}; choose threshold")
