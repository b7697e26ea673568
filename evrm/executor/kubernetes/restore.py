"""How far a container can go back to its owner's values. No I/O."""

import math

from evrm.core.resources import MEMORY
from evrm.executor.kubernetes.sizing import MEMORY_HEADROOM, Situation
from evrm.executor.kubernetes.values import differences, round_up, shown, title
from evrm.platform.kube.knobs import LIMIT, REQUEST, RESOURCE_OF, Values


def nearest_to_owners(
    original: Values, now: Values, situation: Situation
) -> tuple[Values, list[str]]:
    """The changes that come nearest to the owner's values, and a line for each left different."""
    values = now | {knob: original[knob] for knob in original.keys() & now.keys()}
    reasons = {}
    knob, resident_bytes = LIMIT[MEMORY], situation.resident_bytes
    if knob in now and values[knob] < now[knob]:
        if math.isnan(resident_bytes):
            values[knob] = now[knob]
            reasons[MEMORY] = "its memory use cannot be read from here; restore on its node"
        elif values[knob] < (safe := round_up(MEMORY, resident_bytes * MEMORY_HEADROOM)):
            values[knob] = min(safe, now[knob])
            reasons[MEMORY] = f"{shown(knob, int(resident_bytes))} is in use"
    for resource, request in REQUEST.items():
        if request not in now:
            continue
        limit = values.get(LIMIT[resource], math.inf)
        wanted = limit if situation.guaranteed else min(values[request], limit)
        room = max(situation.room.get(resource, math.inf), 0)
        values[request] = int(min(wanted, now[request] + room))
        if values[request] < wanted:
            reasons[resource] = "the node has no room left; restore again when it has"
        if situation.guaranteed:
            values[LIMIT[resource]] = values[request]
    lines = [
        f"{title(knob)} is {shown(knob, values[knob])}, not {shown(knob, value)}: "
        + reasons.get(RESOURCE_OF[knob], "a request may not exceed its limit")
        for knob, value in differences(original, values).items()
        if knob in values
    ]
    return differences(values, now), lines
