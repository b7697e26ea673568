"""Whose cache to take when the pool's memory is nearly all occupied."""

from collections.abc import Sequence

from evrm.calculator.seat import Seat
from evrm.core.resources import MEMORY, MIB
from evrm.core.state import HostState

_FULL = 0.95  # of the pool
_STEP_BYTES = 64 * MIB


def reclaims(seats: Sequence[Seat], state: HostState) -> dict[str, int]:
    """Bytes by instance: what lies beyond its share, lowest class first."""
    samples = {slot: seat.seen.figures.sample for slot, seat in enumerate(seats)}
    sizes = {slot: s.resident_bytes for slot, s in samples.items() if s and s.resident_bytes > 0}
    excess_bytes = sum(sizes.values()) - _FULL * state.pool[0, MEMORY, 0]
    amounts = {}
    for slot in sorted(sizes, key=lambda slot: -seats[slot].rank) if excess_bytes > 0 else ():
        seen = seats[slot].seen
        amount = min(sizes[slot] - state.share[0, MEMORY, slot], _STEP_BYTES, excess_bytes)
        calm = seen.figures.usage[MEMORY] >= 0 and not seen.figures.pressure[MEMORY]
        if amount >= MIB and calm and state.managed[0, MEMORY, slot] and not seen.busy:
            excess_bytes -= amount
            amounts[seen.key] = int(amount)
    return amounts
