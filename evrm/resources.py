"""Resources and service classes, as data."""

from dataclasses import dataclass
from typing import Literal, get_args

MIB = 2**20
GIB = 2**30


@dataclass(frozen=True)
class Resource:
    """One row of what EVRM divides. Amounts are in cores, bytes or bytes a second."""

    name: str
    compressible: bool  # running short slows an instance down instead of killing it
    floor: float  # the share that even an idle instance keeps
    step: float  # shares are multiples of this
    kernel_lends: bool = False  # the kernel hands out spare capacity and enforces the pool itself


TABLE = (
    Resource("cpu", compressible=True, floor=0.01, step=0.001),
    Resource("memory", compressible=False, floor=8 * MIB, step=MIB),
    Resource("net_in", compressible=True, floor=12_500, step=125, kernel_lends=True),
    Resource("net_out", compressible=True, floor=12_500, step=125, kernel_lends=True),
)
RESOURCES = tuple(resource.name for resource in TABLE)
CPU, MEMORY, NET_IN, NET_OUT = range(len(TABLE))

ServiceClass = Literal["exclusive", "reserved", "latency", "standard", "best-effort"]
# The order of service. An instance's rank is its class's index.
CLASSES: tuple[ServiceClass, ...] = get_args(ServiceClass)
EXCLUSIVE, RESERVED, LATENCY, STANDARD, BEST_EFFORT = range(len(CLASSES))

Objective = Literal["performance", "balanced", "density"]
