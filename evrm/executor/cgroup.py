"""Limits as cgroup files, under the same knob names on v1 and v2."""

import os
from typing import Any

from evrm.backend import Settings
from evrm.errors import EngineError
from evrm.monitor.cgroup import CgroupPaths
from evrm.monitor.host import parse_cpu_list

QUOTA, WEIGHT, BURST = "file:quota", "file:weight", "file:burst"
RESERVATION, CPUSET, LIMIT = "file:reservation", "file:cpuset", "file:limit"
_FILES = {  # v1, v2
    QUOTA: ("cpu.cfs_quota_us", "cpu.max"),
    WEIGHT: ("cpu.shares", "cpu.weight"),
    BURST: ("cpu.cfs_burst_us", "cpu.max.burst"),
    RESERVATION: ("memory.soft_limit_in_bytes", "memory.low"),
    CPUSET: ("cpuset.cpus", "cpuset.cpus"),
    LIMIT: ("memory.limit_in_bytes", "memory.max"),
}
_NO_LIMIT_FROM_BYTES = 2**62


def read_knobs(cgroup: CgroupPaths, knobs: tuple[str, ...], writable: bool = True) -> Settings:
    """Quota is [quota_us or -1, period_us], the cpuset a list, and an amount that is not set 0."""
    settings: Settings = {}
    for knob in knobs:
        name = _FILES[knob][cgroup.v2]
        text = cgroup.read(name)
        if text is None or (writable and not os.access(cgroup.file(name) or "", os.W_OK)):
            continue
        if knob == QUOTA:
            text += "" if cgroup.v2 else f" {cgroup.read('cpu.cfs_period_us') or 100_000}"
            settings[knob] = [int(word) for word in text.replace("max", "-1").split()]
        elif knob == CPUSET:
            settings[knob] = list(parse_cpu_list(text))
        elif text == "max":
            settings[knob] = -1 if knob == RESERVATION else 0
        else:
            settings[knob] = int(text) if int(text) < _NO_LIMIT_FROM_BYTES else 0
    return settings


def write_knob(cgroup: CgroupPaths, knob: str, value: Any) -> None:
    if knob == QUOTA:
        text = f"{value[0]} {value[1]}".replace("-1", "max") if cgroup.v2 else str(value[0])
    elif knob == CPUSET:
        text = ",".join(map(str, value))
    elif knob == RESERVATION:
        text = str(value).replace("-1", "max") if cgroup.v2 else str(value or -1)
    else:
        text = str(value)
    write_file(cgroup, _FILES[knob][cgroup.v2], text)


def write_file(cgroup: CgroupPaths, name: str, text: str) -> None:
    try:
        fd = os.open(cgroup.file(name) or "", os.O_WRONLY | os.O_TRUNC)
        try:
            os.write(fd, f"{text}\n".encode())
        finally:
            os.close(fd)
    except OSError as error:
        # A container that has stopped is not gone, so this is never a GoneError.
        raise EngineError(f"the kernel refused {text!r} for {name}: {error.strerror}") from None
