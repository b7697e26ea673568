"""Making any proposal for offload safe."""

import numpy as np

from evrm.calculator.refine.decision import Refinement
from evrm.calculator.refine.fitting import fit
from evrm.core.resources import CLASSES, MEMORY, MIB
from evrm.core.state import MEMORY_ROW, Array, HostState

_LEAST_BYTES = 64 * 1024
_HOST_BYTES_S = 64 * MIB  # compressing takes CPU from everybody
_SWAP_PART = 0.8  # of its owner's swap limit; the rest is for when it reaches its memory limit
_STALLED = 0.01  # no policy may take more from an instance that stalls for this part of the time


def refine_offload(proposed: Array, state: HostState, settings: Refinement) -> Array:
    """Bytes to move out now. The lowest class goes first when the store or the pace is short."""
    allowed = state.offload & state.managed[MEMORY_ROW] & ~state.starting
    allowed &= (state.usage[MEMORY_ROW] >= 0) & (state.memory_stall < _STALLED)
    above_floor = state.resident_bytes - np.maximum(state.minimum[MEMORY_ROW], MEMORY.kind.floor)
    swap_room = _SWAP_PART * state.swap_limit_bytes - state.offloaded_bytes
    most = np.where(allowed, np.maximum(np.minimum(above_floor, swap_room), 0), 0)
    wanted = np.minimum(np.where(proposed > 0, proposed, 0), most)
    room = np.clip(state.store_room_bytes, 0, _HOST_BYTES_S * settings.tick_s)
    amounts = fit([np.zeros_like(wanted), wanted], room, len(CLASSES) - 1 - state.rank)
    return np.where(amounts >= _LEAST_BYTES, amounts, 0)
