"""One moment of a batch of hosts, as arrays.

Arrays are [hosts, resources, instances]. What has one value per instance is [hosts, 1, instances],
and what has one per pool is [hosts, resources, 1], so that everything broadcasts.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evrm.core.resources import COMMON, CPU, MEMORY, STANDARD, Resource

Array = NDArray[np.floating[Any]]
Mask = NDArray[np.bool_]
Ints = NDArray[np.integer[Any]]

CPU_ROW = np.s_[:, CPU.row : CPU.row + 1]
MEMORY_ROW = np.s_[:, MEMORY.row : MEMORY.row + 1]
COMMON_ROWS = np.s_[..., : len(COMMON), :]


class Layout(tuple[Resource, ...]):
    """A host's resources, in the order of their rows: the common ones, then any others by name.

    Its attributes are columns [resources, 1] of what each row's kind says.
    """

    def __new__(cls, resources: Iterable[str] = ()) -> "Layout":
        others = sorted(set(resources) - set(COMMON))
        return super().__new__(cls, (*COMMON, *map(Resource, others)))

    def __init__(self, resources: Iterable[str] = ()) -> None:
        kinds = [resource.kind for resource in self]
        self.space: Mask = np.array([[kind.space] for kind in kinds])
        self.rate: Mask = ~self.space
        self.kernel_lends: Mask = np.array([[kind.kernel_lends] for kind in kinds])
        self.is_cpu: Mask = np.array([[resource == CPU] for resource in self])
        self.is_memory: Mask = np.array([[resource == MEMORY] for resource in self])
        self.floor: Array = np.array([[kind.floor] for kind in kinds], float)
        self.step: Array = np.array([[kind.step] for kind in kinds], float)
        # Use far below a floor is all the same, and an idle instance needs a finite log.
        self.tiny: Array = (self.floor / 4).astype(np.float32)


COMMON_LAYOUT = Layout()


def total(values: Array) -> Array:
    """The sum over instances. `einsum` is several times faster than `sum` on a short last axis."""
    summed: Array = np.einsum("...n->...", values)[..., None]
    return summed


@dataclass
class HostState:
    """One moment of a batch of hosts. An empty slot is unmanaged and holds nothing."""

    pool: Array  # per pool; finite, and 0 for a resource that is only observed
    managed: Mask  # where False, share and ceiling stay as they are, and the share is still charged
    usage: Array  # NaN where unknown
    pressure: Array  # 0 to 1: the throttle ratio, or the stall ratio (1 on an OOM kill)
    share: Array
    ceiling: Array  # inf where there is none
    owner_limit: Array  # the ceiling that the owner set; inf where there is none
    minimum: Array
    maximum: Array  # inf for no bound but the pool
    grow_only: Mask
    # One value per instance from here on.
    rank: Ints  # index into CLASSES
    starting: Mask
    hard_memory: Mask  # the memory ceiling follows the share: a balloon, or hard shrinking
    held_bytes: Array  # the memory ceiling as last seen in force, such as a balloon's real size
    growth_bytes_s: Array  # how fast memory use is rising
    open_cores: Array | None = None  # its CPU ceiling if weights alone divide the CPUs, else NaN
    layout: Layout = COMMON_LAYOUT

    @classmethod
    def empty(cls, hosts: int, instances: int, layout: Layout = COMMON_LAYOUT) -> "HostState":
        full, each = (hosts, len(layout), instances), (hosts, 1, instances)
        return cls(
            pool=np.zeros((hosts, len(layout), 1)),
            managed=np.zeros(full, bool),
            usage=np.full(full, np.nan),
            pressure=np.zeros(full),
            share=np.zeros(full),
            ceiling=np.full(full, np.inf),
            owner_limit=np.full(full, np.inf),
            minimum=np.zeros(full),
            maximum=np.full(full, np.inf),
            grow_only=np.zeros(full, bool),
            rank=np.full(each, STANDARD),
            starting=np.zeros(each, bool),
            hard_memory=np.zeros(each, bool),
            held_bytes=np.zeros(each),
            growth_bytes_s=np.zeros(each),
            layout=layout,
        )

    @property
    def headcount(self) -> Array:
        """How many managed instances draw on each pool; at least 1."""
        return np.maximum(total(self.managed.astype(float)), 1.0)
