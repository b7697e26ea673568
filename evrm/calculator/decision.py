"""A decision, and the reasons behind it."""

from dataclasses import dataclass
from enum import StrEnum

from evrm.calculator.state import Array
from evrm.resources import MIB, TABLE

# With less, starting a process in a busy instance, as `docker exec` does, takes many seconds.
LEAST_CORES = 0.1


@dataclass(frozen=True)
class Refinement:
    """The settings of refinement. docs/configuration.md explains those that operators can set."""

    lend_spare: bool = True
    overcommit: bool = False
    dead_band: float = 0.05  # changes under this part of the share are not made
    shrink_step: float = 0.3  # the most that a CPU or bandwidth share falls in a tick
    memory_shrink_step: float = 0.1
    hold_pressure: float = 0.2  # no shrinking above this pressure
    reserve_bytes: float = 192 * MIB  # kept free in a guest, or under a hard-shrunk limit
    horizon_s: float = 2.0  # memory ceilings cover present growth for this long
    least_cores: float = 0.0  # no CPU ceiling is lower, while the pool allows
    floors: tuple[float, ...] = tuple(resource.floor for resource in TABLE)
    steps: tuple[float, ...] = tuple(resource.step for resource in TABLE)


class Reason(StrEnum):
    INVALID = "the proposal was not a usable number"
    HELD = "no shrinking while short, starting or grow-only"
    SLOW_SHRINK = "shrinking slowly"
    DEAD_BAND = "change too small to make"
    FLOOR = "safety floor"
    ROUNDED = "rounded"
    BOUNDS = "min or max bound"
    UNKNOWN = "no fresh figures"
    POOL = "fitted into the pool by class"
    MEMORY_CEILING = "held to the memory ceiling"
    # The rest are about the ceiling.
    FOLLOWS_SHARE = "ceiling follows the share"
    LENT = "spare capacity lent"
    STARTING = "start-up head-room"
    RESPONSIVE = "kept responsive"
    BY_WEIGHT = "weights divide the CPUs, so no quota has to"
    NEAR_LIMIT = "use is nearing the limit"
    RAISE_RETURNED = "returning to the owner's limit"
    CLAIMED = "the pool's memory is claimed"
    NOT_FREE = "waiting for memory to be seen free"


Trail = list[tuple[Reason, Array]]


@dataclass(frozen=True)
class Decision:
    """Refined shares and ceilings, with the value after each step that led to them."""

    proposed: Array
    share: Array
    ceiling: Array
    share_trail: Trail
    ceiling_trail: Trail

    def share_steps(self, at: tuple[int, int, int]) -> list[tuple[Reason, float]]:
        """The steps that altered the proposal at (host, resource, instance)."""
        return _altering(self.share_trail, at, float(self.proposed[at]))

    def ceiling_steps(self, at: tuple[int, int, int], before: float) -> list[tuple[Reason, float]]:
        return _altering(self.ceiling_trail, at, before)


def _altering(trail: Trail, at: tuple[int, int, int], value: float) -> list[tuple[Reason, float]]:
    steps = []
    for reason, values in trail:
        if (after := float(values[at])) != value:
            steps.append((reason, after))
            value = after
    return steps
