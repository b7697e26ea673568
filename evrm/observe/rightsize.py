"""Static limits that would have fitted a recording, in each engine's own words."""

import json
import math
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from evrm.observe.summary import InstanceSummary
from evrm.resources import CPU, MEMORY, MIB

RULE = (
    "CPU is the 99th percentile of use plus a quarter. Memory is the peak plus 30%, and for a guest"
    " at least 192 MiB more than the peak. An instance that was short for over 1% of the time"
    " wanted more than could be seen, so it gets its peak plus half. CPU stops at the whole cores"
    " that the pool or the peak shows the host to have."
)
_CPU_STEP = 0.05
_MEMORY_STEP_MIB = 16
_PERIOD_US = 100_000


@dataclass(frozen=True)
class Size:
    """None where its use was never known."""

    name: str
    cores: float | None
    memory_mib: int | None
    was_short: bool


def size_of(instance: InstanceSummary) -> Size:
    short = [instance.mean("short_s", resource) > 0.01 for resource in (CPU, MEMORY)]
    cores = 1.5 * instance.peak[CPU] if short[CPU] else 1.25 * instance.cpu_quantile(0.99)
    # Docker refuses more cores than the host has. A measured peak can overshoot them a little.
    host_cores = np.ceil(max(instance.pool_cores, 0.95 * instance.peak[CPU], 1))
    cores = float(min(cores, host_cores))
    peak_mib = instance.peak[MEMORY] / MIB
    mib = max(peak_mib * (1.5 if short[MEMORY] else 1.3), 32)
    if instance.backend == "libvirt":
        mib = max(mib, peak_mib + 192, 256)
    return Size(
        instance.name,
        round(_up(max(cores, 0.1), _CPU_STEP), 2) if math.isfinite(cores) else None,
        int(_up(mib, _MEMORY_STEP_MIB)) if math.isfinite(mib) else None,
        any(short),
    )


def _up(value: float, step: float) -> float:
    return math.ceil(value / step - 1e-9) * step


def compose(sizes: Sequence[Size]) -> str:
    lines = ["# The keys are container names: use each one's service name.", "services:"]
    for size in sizes:
        lines.append(f"  {json.dumps(size.name)}:{'  # was short' * size.was_short}")
        lines += [f"    cpus: {size.cores:g}"] if size.cores else []
        lines += [f"    mem_limit: {size.memory_mib}m"] if size.memory_mib else []
    return "\n".join(lines)


def virsh(sizes: Sequence[Size]) -> str:
    lines = ["# Neither can exceed the guest's defined maximum."]
    for size in sizes:
        guest = f"--live --config {shlex.quote(f'--domain={size.name}')}"
        if size.cores:
            quota = f"global_period={_PERIOD_US} global_quota={round(size.cores * _PERIOD_US)}"
            lines.append(f"virsh schedinfo {guest} {quota}")
        if size.memory_mib:
            lines.append(f"virsh setmem {guest} --size {size.memory_mib}MiB")
    return "\n".join(lines)


def kubernetes(sizes: Sequence[Size]) -> str:
    documents = []
    for size in sizes:
        limits = [f"cpu: {round(size.cores * 1000)}m"] if size.cores else []
        limits += [f"memory: {size.memory_mib}Mi"] if size.memory_mib else []
        documents.append(f"# {size.name}\nresources:\n  limits: {{{', '.join(limits)}}}")
    return "\n---\n".join(documents)


# By backend: the title of the text to paste, and what writes it.
WRITERS: dict[str, tuple[str, Callable[[Sequence[Size]], str]]] = {
    "docker": ("Compose", compose),
    "sim": ("Compose, had these been containers", compose),
    "libvirt": ("virsh", virsh),
    "kubernetes": ("Kubernetes", kubernetes),
}
