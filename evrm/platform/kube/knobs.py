"""A container's four settings, in whole millicores and bytes, named as a ResourceQuota does."""

import math
from collections.abc import Mapping

from evrm.core.resources import CPU, MEMORY, MIB, Resource, show

Values = dict[str, int]  # a knob that the owner did not set is absent, and is never added

REQUEST = {CPU: "requests.cpu", MEMORY: "requests.memory"}
LIMIT = {CPU: "limits.cpu", MEMORY: "limits.memory"}
RESOURCE_OF = {knob: resource for knobs in (REQUEST, LIMIT) for resource, knob in knobs.items()}
PER_UNIT = {CPU: 1000, MEMORY: 1}  # knob units in one of EVRM's base units


def whole(resource: Resource, amount: float) -> int:
    """Cores or bytes, rounded up to a millicore or a MiB."""
    if resource == CPU:
        return math.ceil(amount * 1000 - 1e-6)
    return math.ceil(amount / MIB) * MIB


def quantity(knob: str, value: int) -> str:
    """The value as the API takes it. The server turns it into its usual spelling, such as 2Gi."""
    if RESOURCE_OF[knob] == CPU:
        return f"{value}m"
    binary = value % MIB == 0 or (value % 1024 == 0 and value % 1000 != 0)
    return f"{value // 1024}Ki" if binary else str(value)


def title(knob: str) -> str:
    return f"{RESOURCE_OF[knob]} {knob.partition('s.')[0]}"


def shown(knob: str, value: int) -> str:
    resource = RESOURCE_OF[knob]
    return show(resource, value / PER_UNIT[resource])


def all_equal(values: Mapping[str, int]) -> bool:
    """Whether this container, taken alone, would make its pod Guaranteed."""
    return all(LIMIT[r] in values and values.get(REQUEST[r]) == values[LIMIT[r]] for r in REQUEST)


def differences(values: Mapping[str, int], now: Mapping[str, int]) -> Values:
    return {knob: value for knob, value in values.items() if now.get(knob) != value}
