"""Fixed limits that are safe to paste, in each engine's own words.

They contain a runaway and reserve nothing, so they are wide, and may add up to more than the host.
"""

import math

import numpy as np

from evrm.backends import SPECS
from evrm.backends.spec import Size
from evrm.core.resources import BEST_EFFORT, CPU, GIB, MEMORY, MIB, STANDARD, Resource
from evrm.core.units import RATIO, printable
from evrm.views.moments import show_span
from evrm.views.summary import InstanceSummary, Summary, Use

LEAST_S = 300.0
_DAY_S = 86_400
_IDLE_CORES = 0.02
_STILL_GROWING = 1.25
# Programs start on several threads, and a JVM that sees one core picks a slower collector.
_LEAST_CORES = 2
_START_BYTES = 256 * MIB  # for a start, and for the cache that reads and writes pass through
# No history says what is a JVM, and under a limit of 1792 MiB one picks a slower collector.
_MAY_BE_A_JVM_BYTES = 128 * MIB
_WEIGHT_FACTOR = 8  # from class to class


def why_no_limits(instance: InstanceSummary) -> str | None:
    """Why its history is too short to tell."""
    seconds = max(instance.use(resource).totals["seconds"] for resource in (CPU, MEMORY))
    if seconds < LEAST_S:
        return f"it was seen for under {show_span(LEAST_S)}"
    if instance.use(CPU).peak < _IDLE_CORES and seconds < _DAY_S:
        return "it was only seen idle"
    memory = instance.use(MEMORY).course.known
    thirds = [part.max() for part in np.array_split(memory, 3) if part.size]
    rising = len(thirds) == 3 and thirds[0] < thirds[1] < thirds[2]
    if rising and thirds[2] > _STILL_GROWING * thirds[1]:
        return "its memory was still growing"
    return None


def withheld(summary: Summary) -> dict[str, list[str]]:
    """The names of those that get no limits, by the reason."""
    found: dict[str, list[str]] = {}
    for instance in summary.instances:
        if why := why_no_limits(instance):
            found.setdefault(why, []).append(instance.name)
    return found


def suggested_limit(instance: InstanceSummary, resource: Resource) -> float:
    """NaN where the history does not tell, and inf for no limit."""
    use, kind = instance.use(resource), resource.kind
    if not (math.isfinite(use.peak) and kind.divisible):
        return math.nan
    if resource in (CPU, MEMORY) and why_no_limits(instance):
        return math.nan
    if resource == CPU:
        # Docker refuses more cores than the host has, and a quota of all of them holds nothing.
        cores = max(math.ceil(2 * use.peak), _LEAST_CORES)
        return cores if cores < use.largest_pool else math.inf
    if resource == MEMORY:
        amount, step = (2 if _was_short(use) else 1.5) * use.peak + _START_BYTES, 64 * MIB
        if use.peak >= _MAY_BE_A_JVM_BYTES and not instance.is_guest:
            amount = max(amount, 2 * GIB)
        # A balloon cannot pass the guest's defined size.
        return min(
            math.ceil(amount / step) * step, use.owner_limit if instance.is_guest else math.inf
        )
    amount = (1.3 if kind.space else 1.25) * use.peak
    amount = max(1.5 * use.peak if _was_short(use) else amount, kind.floor, kind.least_ceiling)
    rounded = round(math.ceil(amount / kind.step - 1e-9) * kind.step, 9)
    return min(rounded, 1) if kind.unit is RATIO else rounded


def suggested_weight(instance: InstanceSummary) -> float:
    """As a multiple of the default. Only a class lowers it, so a light service never loses."""
    by_class = (
        1 / _WEIGHT_FACTOR
        if instance.rank == BEST_EFFORT
        else _WEIGHT_FACTOR ** (instance.rank < STANDARD)
    )
    return float(by_class * min(max(round(instance.use(CPU).course.quantile(0.99)), 1), 12))


def texts_to_paste(summary: Summary) -> dict[str, str]:
    texts, by_name = {}, sorted(summary.instances, key=lambda instance: instance.name)
    for backend, spec in SPECS.items():
        if reasons := {i: why_no_limits(i) for i in by_name if (i.backend or "docker") == backend}:
            lines = [
                printable(f"# No limits for {i.name}: {why}.") for i, why in reasons.items() if why
            ]
            lines.append(spec.write_limits([_size(i) for i, why in reasons.items() if not why]))
            texts[spec.limits_title] = "\n".join(lines)
    return texts


def _size(instance: InstanceSummary) -> Size:
    cores, memory_bytes = (suggested_limit(instance, resource) for resource in (CPU, MEMORY))
    usual_cores = instance.use(CPU).course.quantile(0.9)
    return Size(
        instance.name,
        instance.service,
        suggested_weight(instance),
        usual_cores,
        cores if math.isfinite(cores) else None,
        None if math.isnan(memory_bytes) else int(memory_bytes / MIB),
        any(_was_short(instance.use(resource)) for resource in (CPU, MEMORY)),
    )


def _was_short(use: Use) -> bool:
    return use.totals.ratio("short_s", "seconds") > 0.01
