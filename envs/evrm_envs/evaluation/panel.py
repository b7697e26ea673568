"""Several policies as one, each on its own hosts, so that they share the cost of a tick."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from evrm.calculator.history import History
from evrm.calculator.policy.protocol import Policy
from evrm.core.state import Array, HostState


class _PartOfHistory(History):
    """The readings of some of another history's hosts, with a memory of its own."""

    def __init__(self, whole: History, hosts: slice) -> None:
        super().__init__(hosts.stop - hosts.start, whole.age.shape[-1])
        self._whole, self._hosts = whole, hosts

    @property
    def age(self) -> Array:
        return self._whole.age[self._hosts]

    def _window(self, key: str, steps: int) -> Array:
        return self._whole._window(key, steps)[:, self._hosts]


class Panel:
    name = "panel"

    def __init__(self, members: Sequence[tuple[Policy, int]], history: History) -> None:
        """`members` are policies, each with its number of hosts."""
        self._members, start = [], 0
        for policy, count in members:
            hosts = slice(start, start := start + count)
            self._members.append((policy, hosts, _PartOfHistory(history, hosts)))

    def propose(self, state: HostState, history: History) -> Array:
        arrays: dict[str, Any] = {
            name: array for name, array in vars(state).items() if isinstance(array, np.ndarray)
        }
        new = history.age == 1
        proposals, any_new = [], new.any()
        for policy, hosts, part in self._members:
            if any_new:
                part.forget(new[hosts].any(1, keepdims=True))
            own = HostState(**{name: array[hosts] for name, array in arrays.items()})
            proposals.append(policy.propose(own, part))
        return np.concatenate(proposals)
