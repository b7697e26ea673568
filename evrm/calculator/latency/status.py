"""How each target of one host is going, for people."""

from collections.abc import Sequence

import numpy as np

from evrm.calculator.latency.keeper import Demands
from evrm.calculator.seat import Seat
from evrm.core.latency import Cause, LatencyStatus
from evrm.core.state import HostState


def statuses(
    seats: Sequence[Seat], state: HostState, demands: Demands, tick_s: float
) -> dict[str, LatencyStatus]:
    """By key. `state` is the decided one. This also counts the tick towards each attainment."""
    found = {}
    suspicion = np.broadcast_to(demands.suspicion, state.share.shape)[0]
    causes = np.broadcast_to(demands.cause, state.rank.shape)[0, 0]
    held = (np.isfinite(state.squeeze) & (state.ceiling >= state.squeeze))[0]
    on_hold = np.array([seat.seen.on_hold for seat in seats])
    for seat in seats:
        if not (target := seat.seen.terms.latency):
            continue
        slot, reading, squeezed = seat.slot, seat.seen.latency, dict[str, dict[str, float]]()
        asked = (demands.budget[0, :, slot, None] < np.inf) | on_hold
        for_it = held & asked & (state.rank[0] > seat.rank)
        for row, other in np.argwhere(for_it).tolist():
            ceilings = squeezed.setdefault(seats[other].seen.instance.name, {})
            ceilings[state.layout[row]] = float(state.ceiling[0, row, other])
        last = seat.latency if seat.latency and seat.latency.target == target else None
        row = int(suspicion[:, slot].argmax())
        seat.latency = found[seat.seen.key] = LatencyStatus(
            target,
            reading,
            (last.met_s if last else 0) + tick_s * (reading.seen_s <= target.target_s),
            (last.missed_s if last else 0) + tick_s * (reading.seen_s > target.target_s),
            state.layout[row] if suspicion[row, slot] > 0 else None,
            Cause(causes[slot]),
            squeezed,
        )
    return found
