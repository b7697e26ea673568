"""Rounding, comparing and writing out the values of knobs."""

import math
from collections.abc import Mapping

from evrm.core.resources import CPU, MIB, Resource, show
from evrm.platform.kube.knobs import PER_UNIT, RESOURCE_OF, Values


def round_up(resource: Resource, amount: float) -> int:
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
    """Such as "cpu limit" for limits.cpu."""
    return f"{RESOURCE_OF[knob]} {knob.partition('s.')[0]}"


def shown(knob: str, value: int) -> str:
    resource = RESOURCE_OF[knob]
    return show(resource, value / PER_UNIT[resource])


def differences(values: Mapping[str, int], now: Mapping[str, int]) -> Values:
    return {knob: value for knob, value in values.items() if now.get(knob) != value}
