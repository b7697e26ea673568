"""Static limits that would have fitted a recording, in each engine's own words."""

import math

from evrm.backends import SPECS
from evrm.backends.spec import Size
from evrm.core.resources import CPU, MEMORY, MIB, Resource
from evrm.core.units import RATIO
from evrm.views.summary import InstanceSummary, Summary, Use


def suggested_limit(instance: InstanceSummary, resource: Resource) -> float:
    """NaN where its use was never known, or no limit can be set."""
    use, kind = instance.use(resource), resource.kind
    if not (math.isfinite(use.peak) and kind.divisible):
        return math.nan
    if _was_short(use):
        amount = 1.5 * use.peak
    else:
        amount = 1.3 * use.peak if kind.space else 1.25 * use.quantile(0.99)
    # CPU and memory go into an engine's settings, which have bounds of their own.
    least, step = max(kind.floor, kind.least_ceiling), kind.step
    if resource == CPU:
        # Docker refuses more cores than the host has. A measured peak can overshoot them a little.
        amount = min(amount, math.ceil(max(use.largest_pool, 0.95 * use.peak, 1)))
        least, step = 0.1, 0.05
    elif kind.unit is RATIO:
        amount = min(amount, 1)
    elif resource == MEMORY:
        spec, step = SPECS.get(instance.backend), 16 * MIB
        least = spec.least_memory_mib(use.peak / MIB) * MIB if spec else least
    return round(math.ceil(max(amount, least) / step - 1e-9) * step, 9)


def texts_to_paste(summary: Summary) -> dict[str, str]:
    texts, by_name = {}, sorted(summary.instances, key=lambda instance: instance.name)
    for backend, spec in SPECS.items():
        sizes = [_size(instance) for instance in by_name if instance.backend == backend]
        if known := [size for size in sizes if size.cores or size.memory_mib]:
            texts[spec.limits_title] = spec.write_limits(known)
    return texts


def _size(instance: InstanceSummary) -> Size:
    cores, memory_bytes = (suggested_limit(instance, resource) for resource in (CPU, MEMORY))
    return Size(
        instance.name,
        None if math.isnan(cores) else cores,
        None if math.isnan(memory_bytes) else int(memory_bytes / MIB),
        any(_was_short(instance.use(resource)) for resource in (CPU, MEMORY)),
    )


def _was_short(use: Use) -> bool:
    return use.totals.ratio("short_s", "seconds") > 0.01
