"""Static limits that would have fitted a recording, in each engine's own words."""

import math

import numpy as np

from evrm.backends import SPECS
from evrm.backends.spec import Size
from evrm.core.resources import CPU, MEMORY, MIB
from evrm.views.summary import InstanceSummary

RULE = (
    "CPU is the 99th percentile of use plus a quarter. Memory is the peak plus 30%, and for a guest"
    " at least 192 MiB more than the peak. An instance that was short for over 1% of the time"
    " wanted more than could be seen, so it gets its peak plus half. CPU stops at the whole cores"
    " that the pool or the peak shows the host to have."
)
_CPU_STEP = 0.05
_MEMORY_STEP_MIB = 16


def size_of(instance: InstanceSummary) -> Size:
    short = [instance.mean("short_s", resource) > 0.01 for resource in (CPU, MEMORY)]
    cores = 1.5 * instance.peak[CPU] if short[CPU] else 1.25 * instance.cpu_quantile(0.99)
    # Docker refuses more cores than the host has. A measured peak can overshoot them a little.
    host_cores = np.ceil(max(instance.pool_cores, 0.95 * instance.peak[CPU], 1))
    cores = float(min(cores, host_cores))
    peak_mib = instance.peak[MEMORY] / MIB
    mib = peak_mib * (1.5 if short[MEMORY] else 1.3)
    if spec := SPECS.get(instance.backend):
        mib = max(mib, spec.least_memory_mib(peak_mib))
    return Size(
        instance.name,
        round(_up(max(cores, 0.1), _CPU_STEP), 2) if math.isfinite(cores) else None,
        int(_up(mib, _MEMORY_STEP_MIB)) if math.isfinite(mib) else None,
        any(short),
    )


def _up(value: float, step: float) -> float:
    return math.ceil(value / step - 1e-9) * step
