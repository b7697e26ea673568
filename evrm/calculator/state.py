"""What the calculator knows about a batch of hosts, now and lately.

Arrays are [hosts, resources, instances]. What has one value per instance is [hosts, 1, instances],
and what has one per pool is [hosts, resources, 1], so that everything broadcasts.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from evrm.resources import CPU, MEMORY, STANDARD, TABLE

Array = NDArray[np.floating[Any]]
Mask = NDArray[np.bool_]
Ints = NDArray[np.integer[Any]]

COMPRESSIBLE = np.array([[resource.compressible] for resource in TABLE])
KERNEL_LENDS = np.array([[resource.kernel_lends] for resource in TABLE])
CPU_ROW = np.s_[:, CPU : CPU + 1]
MEMORY_ROW = np.s_[:, MEMORY : MEMORY + 1]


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
    pressure: Array  # 0 to 1: the throttle ratio, or for memory the stall ratio (1 on an OOM kill)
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

    @classmethod
    def empty(cls, hosts: int, instances: int) -> "HostState":
        full, each = (hosts, len(TABLE), instances), (hosts, 1, instances)
        return cls(
            pool=np.zeros((hosts, len(TABLE), 1)),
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
        )

    @property
    def headcount(self) -> Array:
        """How many managed instances draw on each pool; at least 1."""
        return np.maximum(total(self.managed.astype(float)), 1.0)


class Policy(Protocol):
    """Proposes shares. Whatever it must remember lives in the history, so it follows instances."""

    @property
    def name(self) -> str: ...

    def propose(self, state: HostState, history: "History") -> Array: ...


class History:
    """The latest readings of every slot, and whatever policies keep about it."""

    DEPTH = 64

    def __init__(self, hosts: int, instances: int) -> None:
        self._shape = (hosts, len(TABLE), instances)
        self._cursor = 0
        self.arrays: dict[str, Array] = {}

    def kept(self, key: str, *leading: int) -> Array:
        """A float32 array [*leading, hosts, resources, instances], to be updated in place.

        It is zero for a slot that is new, and moves with the slots when they are rearranged.
        """
        # A hand-over from another release may hold the key in another shape.
        if key not in self.arrays or self.arrays[key].shape[:-3] != leading:
            self.arrays[key] = np.zeros((*leading, *self._shape), np.float32)
        return self.arrays[key]

    @property
    def age(self) -> Array:
        """How many known readings each slot has had."""
        return self.kept("age")

    @property
    def peak(self) -> Array:
        """The highest use lately; it halves in about half a minute."""
        return self.kept("peak")

    def usage(self, steps: int) -> Array:
        """The last readings, oldest first, as a view [steps, hosts, resources, instances]."""
        return self._window("usage", steps)

    def pressure(self, steps: int) -> Array:
        return self._window("pressure", steps)

    def push(self, state: HostState) -> None:
        """Record one tick. An unknown reading repeats the last, and a first one fills the past."""
        known = ~np.isnan(state.usage)
        usage = np.where(known, state.usage, self.usage(1)[0])
        first = known & (self.age == 0)
        if first.any():
            self._ring("usage")[:, first] = usage[first]
        self._cursor = (self._cursor + 1) % self.DEPTH
        for key, values in (("usage", usage), ("pressure", state.pressure)):
            self._ring(key)[self._cursor :: self.DEPTH] = values
        self.age[...] += known
        np.maximum(self.peak * 0.977, usage, out=self.peak, casting="same_kind")

    def forget(self, slots: Mask) -> None:
        """Clear the slots [hosts, 1, instances] that get a new instance."""
        hosts, instances = np.nonzero(slots[:, 0])
        for values in self.arrays.values():
            values[..., hosts, :, instances] = 0

    def rearrange(self, sources: list[int]) -> None:
        """Make slot i what slot sources[i] was, or a new slot where that is -1."""
        self._shape = (*self._shape[:2], len(sources))
        for key, values in self.arrays.items():
            padded = np.concatenate([values, np.zeros((*values.shape[:-1], 1), np.float32)], -1)
            self.arrays[key] = np.take(padded, np.array(sources, int), axis=-1)

    def unrolled(self) -> dict[str, Array]:
        """The arrays as a new `History` would lay them out, for a hand-over."""
        return {key: self._turned(key, values, -1) for key, values in self.arrays.items()}

    def copy_of(self, slot: int) -> dict[str, Array]:
        """All that is kept of one slot, for `put_back` in a later tick."""
        return {k: self._turned(k, v[..., slot], -1).copy() for k, v in self.arrays.items()}

    def put_back(self, slot: int, kept: dict[str, Array]) -> None:
        for key, values in kept.items():
            if self.arrays[key].shape[:-1] == values.shape:
                self.arrays[key][..., slot] = self._turned(key, values, 1)

    def _turned(self, key: str, values: Array, direction: int) -> Array:
        ring = key in ("usage", "pressure")
        return np.roll(values, direction * self._cursor, 0) if ring else values

    def _ring(self, key: str) -> Array:
        # Every reading is stored twice, DEPTH apart, so that any window is one slice.
        return self.kept(key, 2 * self.DEPTH)

    def _window(self, key: str, steps: int) -> Array:
        end = self._cursor + self.DEPTH + 1
        return self._ring(key)[end - steps : end]
