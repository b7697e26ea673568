"""Which CPUs each instance may run on."""

import math
from collections.abc import Sequence

from evrm.calculator.cpu.pinning import PinRequest, place
from evrm.calculator.seat import Seat
from evrm.core.observation import Machine
from evrm.core.resources import BEST_EFFORT, CPU, LATENCY, RESERVED
from evrm.core.state import HostState


def pin(seats: Sequence[Seat], machine: Machine) -> None:
    """Give the top classes cores of their own. One that cannot have any is served as `latency`."""
    requests = [
        PinRequest(seat, seat.rank, max(math.ceil(seat.seen.terms.resources[CPU].minimum), 1))
        for seat in seats
        if seat.rank <= RESERVED and seat.seen.can.pinning
    ]
    placement = place(requests, machine.cores)
    for seat in seats:
        seat.pin_refusal = None
        if seat.rank <= RESERVED and seat not in placement.pinned:
            why = placement.refused.get(seat, f"{seat.seen.backend} cannot pin")
            seat.rank, seat.pin_refusal = LATENCY, f"not pinned, and served as latency: {why}"
        seat.cpus = placement.cpus(seat, seat.rank)


def confine(
    seats: Sequence[Seat], state: HostState, machine: Machine
) -> dict[Seat, tuple[int, ...]]:
    """CPUs for best-effort work that no weight holds back, since another backend runs its betters.

    Under a quota alone it would run on every CPU at once, at the start of each period.
    """
    urgent = {seat.seen.backend for seat in seats if seat.rank <= LATENCY}
    if not urgent:
        return {}
    taken_cores = sum(
        min(share, seat.seen.figures.usage[CPU])
        for seat, share in zip(seats, state.share[0, CPU].tolist(), strict=True)
        if seat.rank < BEST_EFFORT
    )
    count = max(round(float(state.pool[0, CPU, 0]) - taken_cores), 1)
    return {
        seat: (seat.cpus or machine.usable_cpus)[:count]
        for seat in seats
        if seat.rank == BEST_EFFORT and urgent - {seat.seen.backend} and seat.seen.can.pinning
    }
