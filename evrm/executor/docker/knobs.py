"""What a container's knobs mean, and the values that meet a target. Nothing here does I/O.

The engine's knobs are `cpu` [NanoCpus, CpuQuota, CpuPeriod], `weight` (CpuShares) and `memory`
[Memory, MemorySwap]. Its `cpuset` and `reservation` are only read, to notice the owner's changes.
The knobs that are cgroup files are named in cgroup_files.py.
"""

import math
import mmap
from collections.abc import Mapping
from typing import Any

from evrm.core.contracts import DRIFT, KERNEL, Limits, Settings, Target
from evrm.core.resources import CPU, LATENCY, MEMORY, MIB, Resource, show
from evrm.executor import disk_files, scheduler, victims
from evrm.executor.cgroup_files import BURST, CPUSET, IDLE, QUOTA, RESERVATION, WEIGHT
from evrm.executor.docker import shares
from evrm.executor.enforced import Enforced, capped_by_parents, swap_limit_bytes
from evrm.executor.file_knobs import LEAST_MEMORY_BYTES, plan_reservation
from evrm.executor.file_knobs import plan_cpuset as plan_cpuset
from evrm.executor.scheduler import DEFAULT_PERIOD_US

_MOST_BURST_US = 50_000
_NANO_CPUS_PER_QUOTA_US = 10**9 // DEFAULT_PERIOD_US


def limits(settings: Settings, convert: shares.Conversion) -> Limits:
    weight = settings[WEIGHT] if WEIGHT in settings else convert(settings["weight"])
    kernel: Enforced | None = settings.get(KERNEL)
    limit_bytes, with_swap_bytes = settings["memory"]
    # The engine's word counts too: a reload of systemd can lift a ban on swap from the kernel.
    swap_bytes = with_swap_bytes - limit_bytes if with_swap_bytes > 0 else math.inf
    return Limits(
        cpu_cores=scheduler.quota_cores(*(settings.get(QUOTA) or _quota(settings["cpu"]))),
        memory_bytes=limit_bytes or math.inf,
        reservation_bytes=max(settings.get(RESERVATION, 0), 0),
        weight=scheduler.relative_weight(weight, convert is not shares.unchanged),
        cpu_count=len(settings.get(CPUSET) or settings.get("cpuset", ())) or math.inf,
        parent_cpu_cores=kernel.parent_cpu_cores if kernel else math.inf,
        parent_reservation_bytes=kernel.parent_reservation_bytes if kernel else math.inf,
        others=disk_files.ceilings(settings),
        swap_bytes=min(swap_bytes, swap_limit_bytes(kernel)),
        first_victim=victims.is_first(settings),
        idle=weight == IDLE,
    )


def implied(knob: str, owners: Any, now: Settings, convert: shares.Conversion) -> Settings:
    """What the runtime writes to the cgroup for an engine's knob."""
    if knob == "cpu":
        return {QUOTA: _quota(owners)}
    if knob == "weight":
        # A container may have another runtime than the default, so the kernel's word counts.
        either = () if convert is shares.unchanged else (shares.linear, shares.curved)
        converted = any(now.get(WEIGHT) == each(owners) for each in either)
        return {WEIGHT: now[WEIGHT] if converted and now[knob] == owners else convert(owners)}
    if knob == "cpuset":
        return {CPUSET: owners} if owners else {}
    if knob == "reservation":
        return {RESERVATION: owners - owners % mmap.PAGESIZE}
    return {}


def plan_quota(target: Target, original: Settings, now: Settings, cpu_count: int) -> Settings:
    """The quota, and the burst that goes with it."""
    cores, kernel = target.ceiling[CPU], now.get(KERNEL)
    owners_us, owners_period_us = original.get(QUOTA) or _quota(original["cpu"])
    period_us = (now.get(QUOTA) or _quota(now["cpu"]))[1]
    if math.isinf(cores) or abs(cores * owners_period_us - owners_us) < 1:
        cores = scheduler.quota_cores(owners_us, owners_period_us)
        quota_us = -1 if math.isinf(cores) else scheduler.quota_us(cores, period_us)
    else:
        quota_us = scheduler.quota_us(min(cores, cpu_count), period_us)
        if kernel and not kernel.v2:  # v1 refuses the whole update for a quota over a parent's
            quota_us = math.floor(min(quota_us, kernel.parent_cpu_cores * period_us + 1e-6))
    planned: Settings = {}
    if QUOTA in now:
        planned[QUOTA] = [quota_us, period_us]
    elif now["cpu"][0]:  # Docker cannot unset NanoCpus, and takes no quota beside it
        nano_cpus = quota_us * _NANO_CPUS_PER_QUOTA_US if quota_us > 0 else cpu_count * 10**9
        owners = quota_us == owners_us and original["cpu"][0]
        planned["cpu"] = [owners or nano_cpus, *now["cpu"][1:]]
    else:
        planned["cpu"] = [0, quota_us, now["cpu"][2]]
    if BURST in now:
        burst_us = _MOST_BURST_US if target.rank <= LATENCY and quota_us > 0 else 0
        if QUOTA in now:  # any `docker update` rewrites the stored quota, which it may not pass
            burst_us = round(min(burst_us, _cores(now["cpu"]) * period_us))
        burst_us = max(burst_us, original[BURST])
        planned[BURST] = min(burst_us, quota_us) if quota_us > 0 else burst_us
    return planned


def plan_weight(
    target: Target, original: Settings, now: Settings, convert: shares.Conversion
) -> Settings:
    v2 = convert is not shares.unchanged
    if WEIGHT in now:
        weight = scheduler.weight(target.weight, original[WEIGHT], now[WEIGHT], v2)
        if target.idle and (kernel := now.get(KERNEL)) and kernel.can_idle:
            weight = IDLE
        return {WEIGHT: weight, "weight": original["weight"]}
    owners, present = original["weight"], now["weight"]
    weight = scheduler.weight(target.weight, convert(owners), convert(present), v2)
    known = (value for value in (owners, present) if convert(value) == weight)
    return {"weight": next(known, None) or shares.for_weight(weight, convert)}


def plan_memory(target: Target, original: Settings, now: Settings) -> Settings:
    planned: Settings = {}
    owner_bytes, owner_swap_bytes = original["memory"]
    if owner_bytes and math.isfinite(target.ceiling[MEMORY]):
        limit_bytes = max(int(target.ceiling[MEMORY]), LEAST_MEMORY_BYTES)
        # MemorySwap is memory plus swap: keep the owner's allowance, the difference.
        allowance_bytes = owner_swap_bytes - owner_bytes
        swap_bytes = limit_bytes + allowance_bytes if owner_swap_bytes > 0 else owner_swap_bytes
        planned["memory"] = [limit_bytes, swap_bytes]
    return planned | plan_reservation(target, original, now)


def drift(now: Settings) -> dict[str, str]:
    """The engine's knobs for which the kernel enforces something else, and what that is."""
    kernel: Enforced = now[KERNEL]
    found = {}
    cores, (limit_bytes, with_swap_bytes) = _cores(now["cpu"]), now["memory"]
    by_engine = kernel.cpu_cores is not None and QUOTA not in now
    if by_engine and not scheduler.same_quota(cores, kernel.cpu_cores or 0):
        found["cpu"] = _differs("CPU limit", "cpu", kernel.cpu_cores, cores)
    if limit_bytes and _far(kernel.memory_bytes, limit_bytes):
        found["memory"] = _differs("memory limit", "memory", kernel.memory_bytes, limit_bytes)
    elif with_swap_bytes > 0 and _far(kernel.swap_bytes, with_swap_bytes - limit_bytes):
        swap_bytes = with_swap_bytes - limit_bytes
        found["memory"] = _differs("swap limit", "memory", kernel.swap_bytes, swap_bytes)
    return found


def not_in_force(
    ceiling: Mapping[Resource, float], owners: Limits, now: Settings
) -> dict[Resource, str]:
    kernel: Enforced | None = now.get(KERNEL)
    if not kernel:
        return {}
    found = capped_by_parents(ceiling, owners, kernel) | disk_files.not_in_force(ceiling, now)
    if DRIFT in now:
        for knob, text in drift(now).items():
            if knob in now[DRIFT]:
                found[CPU if knob == "cpu" else MEMORY] = text
    return found


def _far(kernel_bytes: float | None, asked_bytes: int) -> bool:
    return kernel_bytes is not None and abs(kernel_bytes - asked_bytes) >= MIB


def _differs(what: str, resource: str, kernel: float | None, engine: float) -> str:
    return f"the kernel's {what} is {show(resource, kernel)}, not {show(resource, engine)}"


def _quota(cpu: list[int]) -> list[int]:
    """The engine's `cpu` as the kernel's quota and period."""
    nano_cpus, quota_us, period_us = cpu
    if nano_cpus:
        return [nano_cpus // _NANO_CPUS_PER_QUOTA_US, DEFAULT_PERIOD_US]
    return [quota_us, period_us or DEFAULT_PERIOD_US]


def _cores(cpu: list[int]) -> float:
    return scheduler.quota_cores(*_quota(cpu))
