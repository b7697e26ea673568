"""Fitting the ceilings of a space into its pool, by what each instance could take unasked."""

import numpy as np

from evrm.calculator.refine.fitting import fit
from evrm.calculator.refine.space import Space
from evrm.core.state import Array, Mask, total


class Claims:
    """An instance claims its whole ceiling. One without a limit, and under `overcommit` any
    container, claims only what it uses and what it is being raised by.
    """

    def __init__(self, space: Space, usage: Array, ballooned: Mask, floor: Array) -> None:
        """`floor` is the least size of the `ballooned`."""
        self._space, self._usage, self._ballooned, self._floor = space, usage, ballooned, floor
        self._pool, self._rank = space.state.pool[space.row], space.state.rank
        self._limited = space.ceiling < np.inf
        self._whole = self._limited & (space.hard | (not space.overcommit))
        self._before = np.where(self._limited, space.ceiling, 0)

    def fit_into_pool(self, wanted: Array, whole_floor: Array) -> Array:
        """Serve what is in use, then balloons' reserves, then raises, then balloons' shares."""
        space, usage, ballooned, before = self._space, self._usage, self._ballooned, self._before
        change = np.where(self._limited, wanted, 0) - before
        claim = np.where(self._whole, before + change, usage + np.maximum(change, 0))
        held = np.where(self._whole, before, usage)
        kept = np.minimum(claim, np.where(ballooned, self._floor, held))
        with_reserves = np.where(ballooned, np.minimum(claim, whole_floor), kept)
        with_raises = np.where(ballooned, with_reserves, claim)
        withheld = claim - fit([kept, with_reserves, with_raises, claim], self._pool, self._rank)
        least = np.minimum(wanted, np.where(ballooned, self._floor, space.ceiling))
        cut = np.maximum(space.round_down(wanted - withheld), least)
        fitted = np.where(withheld > 0, cut, wanted)
        # When idle containers' limits fill the pool, a shrunken guest could never grow back.
        in_use = total(np.where(ballooned, kept, usage))
        no_way_back = (total(kept) > self._pool) & (in_use <= self._pool)
        return np.where(ballooned & no_way_back, np.maximum(fitted, space.ceiling), fitted)

    def grow_into_free(self, fitted: Array) -> Array:
        """Grant growth only from what is seen to be free, and not from what is yet to be freed."""
        before = self._before
        seen = np.where(self._whole, np.maximum(before, self._space.held), self._usage)
        growth = np.maximum(np.where(self._limited, fitted, 0) - before, 0)
        urgent = np.where(self._ballooned, np.clip(self._floor - before, 0, growth), growth)
        # What an instance has not let go of yet is its own to keep.
        own = np.minimum(growth, np.where(self._whole, seen - before, 0))
        room = np.maximum(self._pool - total(seen), 0) + total(own)
        granted = fit([own, np.maximum(own, urgent), growth], room, self._rank)
        return np.where(granted < growth, before + self._space.round_down(granted), fitted)
