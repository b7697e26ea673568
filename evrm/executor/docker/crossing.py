"""Working out what an owner asked for, when their update and ours have crossed.

The engine keeps whichever was stored last. The kernel is given both, in either order.
"""

import math
import mmap
from collections.abc import Mapping, Sequence
from typing import Any

from evrm.executor.docker.watch import Reading
from evrm.executor.scheduler import DEFAULT_PERIOD_US

HostConfig = Mapping[str, Any]  # the body of an update has the same keys

CPU_FIELDS, MEMORY_FIELDS = ("NanoCpus", "CpuQuota", "CpuPeriod"), ("Memory", "MemorySwap")
_NUMBERS = (*CPU_FIELDS, *MEMORY_FIELDS, "CpuShares", "MemoryReservation", "BlkioWeight")
_ROUNDING_CORES = 0.01  # systemd takes a quota in whole percent


def updatable(config: HostConfig) -> dict[str, Any]:
    """What an update can change, with one spelling for each meaning."""
    fields = {key: config.get(key) or 0 for key in _NUMBERS}
    if fields["CpuPeriod"]:
        fields["NanoCpus"] = 0  # Podman derives it from the quota; Docker never has both
    restart = config.get("RestartPolicy") or {}
    return fields | {
        "CpusetCpus": config.get("CpusetCpus") or "",
        "CpusetMems": config.get("CpusetMems") or "",
        "PidsLimit": config.get("PidsLimit") or 0,
        "RestartPolicy": {
            "Name": restart.get("Name") or "no",
            "MaximumRetryCount": restart.get("MaximumRetryCount") or 0,
        },
    }


def updated(config: HostConfig, body: HostConfig) -> dict[str, Any]:
    """What the engine stores after an update, in which 0 means "leave as is"."""
    return updatable({**config, **{key: value for key, value in body.items() if value}})


def owners_cpu(
    old: HostConfig, ours: HostConfig, stored: HostConfig, readings: Sequence[Reading]
) -> dict[str, int]:
    """The CPU fields to send for the owner. `readings` run from before our update until now."""
    if any(stored[key] != ours[key] for key in CPU_FIELDS):
        # Theirs was stored last, but ours may have reached the kernel last.
        in_force = _same_cores(readings[-1].cores, _cores(stored))
        return {} if in_force else {key: stored[key] for key in CPU_FIELDS}
    known = (readings[0].cores, _cores(old), _cores(ours))
    for reading in reversed(readings):
        if math.isinf(reading.period_us) or any(_same_cores(reading.cores, c) for c in known):
            continue
        if math.isinf(reading.cores):
            return {"CpuQuota": -1}
        if stored["NanoCpus"]:
            return {"NanoCpus": round(reading.cores * 1e9)}
        return {"CpuQuota": int(reading.quota_us), "CpuPeriod": int(reading.period_us)}
    return {}


def owners_memory(
    old: HostConfig, ours: HostConfig, stored: HostConfig, readings: Sequence[Reading], v2: bool
) -> dict[str, int]:
    """The memory fields to send for the owner."""
    if any(stored[key] != ours[key] for key in MEMORY_FIELDS):
        in_force = _same_bytes(readings[-1].memory_bytes, stored["Memory"] or math.inf)
        return {} if in_force else {key: stored[key] for key in MEMORY_FIELDS}
    # A runtime writes the two files in turn, so each is judged by itself. "No limit" is never
    # taken for the owner's wish: some runtimes lift the swap limit unasked.
    limits = [math.inf, readings[0].memory_bytes, old["Memory"], ours["Memory"]]
    swaps = [math.inf, readings[0].swap_bytes]
    swaps += [config["MemorySwap"] - config["Memory"] * v2 for config in (old, ours)]
    memory_bytes = _last_other([reading.memory_bytes for reading in readings], limits)
    swap_bytes = _last_other([reading.swap_bytes for reading in readings], swaps)
    if memory_bytes is None and swap_bytes is None:
        return {}
    memory_bytes = memory_bytes or old["Memory"]
    if swap_bytes is None:  # it was left as it was, or made the same as ours
        beside = [r.swap_bytes for r in readings if r.memory_bytes == memory_bytes]
        swap_bytes = next((int(b) for b in beside if memory_bytes * (not v2) <= b < math.inf), None)
    if swap_bytes is not None:
        return {"Memory": memory_bytes, "MemorySwap": swap_bytes + memory_bytes * v2}
    # The kernel shows no swap limit, so the allowance stays.
    total_bytes = memory_bytes + old["MemorySwap"] - old["Memory"] if old["MemorySwap"] > 0 else -1
    return {"Memory": memory_bytes, "MemorySwap": total_bytes}


def _last_other(seen: Sequence[float], known: Sequence[float]) -> int | None:
    others = [value for value in seen if not any(_same_bytes(value, other) for other in known)]
    return int(others[-1]) if others else None


def _cores(config: HostConfig) -> float:
    if config["CpuQuota"] > 0:
        return float(config["CpuQuota"] / (config["CpuPeriod"] or DEFAULT_PERIOD_US))
    return config["NanoCpus"] / 1e9 or math.inf


def _same_cores(one: float, other: float) -> bool:
    return math.isclose(one, other, abs_tol=_ROUNDING_CORES)


def _same_bytes(one: float, other: float) -> bool:
    return math.isclose(one, other, abs_tol=mmap.PAGESIZE)
