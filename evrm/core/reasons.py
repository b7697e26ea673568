"""The stages of refinement, by the words that explain them. Recordings store these words."""

from enum import StrEnum


class Reason(StrEnum):
    INVALID = "the proposal was not a usable number"
    LATENCY_TARGET = "the least that meets its latency target"
    HELD = "no shrinking while short, starting or grow-only"
    SLOW_SHRINK = "shrinking slowly"
    DEAD_BAND = "change too small to make"
    FLOOR = "safety floor"
    ROUNDED = "rounded"
    BOUNDS = "min or max bound"
    SQUEEZED = "squeezed for a higher class's latency target"
    UNKNOWN = "no fresh figures"
    POOL = "fitted into the pool by class"
    MEMORY_CEILING = "held to the memory ceiling"
    # The rest are about the ceiling.
    FOLLOWS_SHARE = "ceiling follows the share"
    LENT = "spare capacity lent"
    STARTING = "start-up head-room"
    RESPONSIVE = "kept responsive"
    BY_WEIGHT = "weights divide the CPUs, so no quota has to"
    UNCAPPED = "no cap is needed beyond its bound"
    LEAST_CEILING = "a lower cap would stall the file system for everybody"
    NEAR_LIMIT = "use is nearing the limit"
    CACHE_REUSED = "it keeps reading back cache that its limit made it drop"
    SPARE_KEPT = "spare memory stays while nobody needs it"
    RAISE_RETURNED = "returning to the owner's limit"
    CLAIMED = "the pool's memory is claimed"
    NOT_FREE = "waiting for memory to be seen free"
