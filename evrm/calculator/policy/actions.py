"""The scale of the actor's actions: from [-1, 1] to a multiple of the last use, and back."""

import numpy as np

from evrm.core.state import Array

# Actions near 0 move in per cents, and the ends span a factor of 8,600: from idle to flat out.
FINE, STRETCH = 0.1, 5.2


def to_action(log_multiple: Array) -> Array:
    size = np.abs(log_multiple) / FINE  # this is arcsinh, which numpy takes ten times as long for
    action: Array = np.copysign(np.log(size + np.sqrt(size * size + 1)), log_multiple) / STRETCH
    return action


def to_log_multiple(action: Array) -> Array:
    grown = np.exp(STRETCH * action)
    log_multiple: Array = FINE / 2 * (grown - 1 / grown)
    return log_multiple


def to_share(action: Array, reference: Array) -> Array:
    share: Array = reference * np.exp(to_log_multiple(action))
    return share
