"""The order of refinement: shares, then the ceilings of rates, then those of each space."""

import numpy as np

from evrm.calculator.refine.balloon import least_size
from evrm.calculator.refine.bounds import find_bounds
from evrm.calculator.refine.claims import Claims
from evrm.calculator.refine.decision import Decision, Refinement, Trail
from evrm.calculator.refine.lending import rate_ceilings
from evrm.calculator.refine.limits import raised_limit, returned_limit
from evrm.calculator.refine.shares import refine_shares
from evrm.calculator.refine.space import Space, spaces_of
from evrm.core.reasons import Reason
from evrm.core.state import Array, HostState, Mask


def refine(proposed: Array, state: HostState, peak: Array, settings: Refinement) -> Decision:
    """Turn proposed shares into shares and ceilings that keep every promise.

    `peak` is the highest recent use, which a raised limit stays above.
    """
    spaces = spaces_of(state, settings)
    bounds = find_bounds(state, spaces, settings)
    share_trail = refine_shares(proposed, bounds, state, settings)
    share = share_trail[-1][1]
    ceiling_trail = rate_ceilings(share, bounds, state, settings)
    ceiling = ceiling_trail[-1][1]
    stages = [
        _space_ceilings(space, share[space.row], bounds.changeable[space.row], peak[space.row])
        for space in spaces
    ]
    for stage in zip(*stages, strict=True):
        ceiling = ceiling.copy()
        for space, (_, values) in zip(spaces, stage, strict=True):
            ceiling[space.row] = values
        ceiling_trail.append((stage[0][0], ceiling))
    share = np.where(bounds.changeable, np.minimum(share, ceiling), share)
    share_trail.append((Reason.MEMORY_CEILING, share))
    return Decision(proposed, share, ceiling, share_trail, ceiling_trail)


def _space_ceilings(space: Space, share: Array, changeable: Mask, peak: Array) -> Trail:
    now = space.ceiling
    usage = np.where(np.isnan(space.usage), space.state.share[space.row], space.usage)
    changeable = changeable & (now < np.inf)  # one that has no limit is not given one
    ballooned, limited = changeable & space.hard, changeable & ~space.hard
    floor = least_size(space, space.tight_floor)

    followed = np.where(ballooned, np.maximum(share, floor), now)
    raised = np.where(limited, raised_limit(space, usage), followed)
    returned = np.where(limited & (raised == now), returned_limit(space, usage, peak), raised)
    claims = Claims(space, usage, ballooned, floor)
    fitted = claims.fit_into_pool(returned, least_size(space, space.whole_floor))
    return [
        (Reason.FOLLOWS_SHARE, followed),
        (Reason.NEAR_LIMIT, raised),
        (Reason.RAISE_RETURNED, returned),
        (Reason.CLAIMED, fitted),
        (Reason.NOT_FREE, claims.grow_into_free(fitted)),
    ]
