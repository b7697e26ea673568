"""Fitting the ceilings of a space into its pool, by what each instance could take unasked."""

from collections.abc import Sequence

import numpy as np

from evrm.calculator.refine.fitting import fit
from evrm.calculator.refine.space import Space
from evrm.core.state import Array, total


class Claims:
    """One way to count what ceilings take from the pool. One without a limit claims its need."""

    def __init__(self, space: Space, need: Array, whole_limits: bool) -> None:
        """Without `whole_limits`, the part of an owner's limit that is not needed is free."""
        self._space, self._need = space, need
        self._limited = space.ceiling < np.inf
        unused = np.maximum(np.minimum(space.owner_limit, space.ceiling) - need, 0)
        self._unclaimed = np.where(space.hard | whole_limits, 0, unused)

    def of(self, ceiling: Array) -> Array:
        return np.where(self._limited, ceiling - self._unclaimed, self._need)

    def fit(self, tiers: Sequence[Array], room: Array) -> Array:
        """The ceilings that `room` can pay for. The first tier is given whatever it costs."""
        claims = [self.of(tier) for tier in tiers]
        withheld = claims[-1] - fit(claims, room, self._space.state.rank)
        cut = np.maximum(self._space.round_down(tiers[-1] - withheld), tiers[0])
        return np.where(withheld > 0, cut, tiers[-1])

    def grow_into_free(self, tiers: Sequence[Array]) -> Array:
        """Grant growth only from what is seen to be free, and not from what is yet to be freed."""
        space, wanted = self._space, tiers[-1]
        # What an instance has not let go of yet is its own to keep.
        seen = np.maximum(space.ceiling, space.held)
        own = np.minimum(seen, wanted)
        free = np.maximum(space.pool - total(self.of(seen)), 0)
        steps = [own, *(np.clip(tier, own, wanted) for tier in tiers)]
        return self.fit(steps, total(self.of(own)) + free)
