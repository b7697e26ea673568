"""What one allocator leaves to the next, across a restart of the daemon."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from evrm.core.state import Array, Layout


@dataclass(frozen=True)
class Inheritance:
    resources: Sequence[str]  # the rows
    keys: Sequence[str]  # the slots
    shares: Mapping[str, Sequence[float]]  # by key
    history: dict[str, Array]

    def of(self, key: str, layout: Layout) -> tuple[Array, dict[str, Array]]:
        """One instance's shares and history in `layout`. A row that is new has neither."""
        rows = [self.resources.index(r) if r in self.resources else -1 for r in layout]
        shares = self.shares.get(key, [np.nan] * len(self.resources))
        known, slot = np.array(rows) >= 0, self.keys.index(key)
        history = {name: kept[..., rows, slot] * known for name, kept in self.history.items()}
        return np.array([*shares, np.nan])[rows], history
