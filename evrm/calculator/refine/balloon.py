"""A ceiling that follows the share: a guest's balloon, or a hard-shrunk limit."""

import numpy as np

from evrm.calculator.refine.space import Space
from evrm.core.state import Array


def least_size(space: Space, floor: Array) -> Array:
    """A short pool or a low `max` stops growth, but never pushes a ceiling down into use."""
    least = np.minimum(space.round_up(floor), np.maximum(space.ceiling, space.maximum))
    return np.where(space.state.grow_only[space.row], np.maximum(least, space.ceiling), least)
