"""The host's disks: which are real, what lies on each, and what a cgroup has read and written."""

import functools
import os
import re
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from evrm.core.resources import Resource, disk_resources

SYS = Path("/sys")
# Bytes read, bytes written, reads, writes.
Counts = tuple[float, float, float, float]
_NOTHING: Counts = (0, 0, 0, 0)
_V2_LINE = re.compile(rb"^(\d+:\d+) rbytes=(\d+) wbytes=(\d+) rios=(\d+) wios=(\d+)", re.M)
_V1_LINES = re.compile(rb"^(\d+:\d+) Read (\d+)\n\1 Write (\d+)", re.M)


@dataclass(frozen=True)
class Disk:
    name: str
    number: str  # MAJOR:MINOR
    weighted: Literal["bfq", "io.cost", ""]  # what divides it by weight


@functools.cache
def disks(sys: Path = SYS) -> Mapping[str, Disk]:
    """By number, those that were there at the start and lie on no other block device."""
    costed = re.findall(r"(?m)^(\S+) enable=1", _read(sys / "fs/cgroup/io.cost.qos"))
    found = {}
    for folder in sorted(sys.glob("block/*")):
        if _is_real(folder):
            number = _read(folder / "dev")
            bfq = "[bfq]" in _read(folder / "queue/scheduler")
            found[number] = Disk(
                folder.name, number, "io.cost" if number in costed else "bfq" if bfq else ""
            )
    return found


def resources(sys: Path = SYS) -> tuple[Resource, ...]:
    return tuple(each for disk in disks(sys).values() for each in disk_resources(disk.name))


def weighted_resources(sys: Path = SYS) -> frozenset[Resource]:
    weighted = (disk for disk in disks(sys).values() if disk.weighted)
    return frozenset(each for disk in weighted for each in disk_resources(disk.name))


def _is_real(folder: Path) -> bool:
    # Read-only loop devices hold packages, by the dozen. Hidden ones are the paths of an NVMe disk.
    usable = _read(folder / "size") not in ("", "0") and _read(folder / "ro") != "1"
    in_memory = folder.name.startswith(("zram", "ram"))
    stacked = any(folder.glob("slaves/*"))
    return usable and not (in_memory or stacked or _read(folder / "hidden") == "1")


@functools.lru_cache(1024)
def disks_under(number: str, sys: Path = SYS) -> tuple[str, ...]:
    """The real disks that a partition, or an LVM, RAID or encrypted volume, lies on."""
    return tuple(sorted(set(_bottoms((sys / "dev/block" / number).resolve())) & disks(sys).keys()))


def _bottoms(folder: Path) -> Iterator[str]:
    folder = folder.parent if (folder / "partition").exists() else folder
    if not (slaves := list(folder.glob("slaves/*"))):
        yield _read(folder / "dev")
    for slave in slaves:
        yield from _bottoms(slave.resolve())


def disks_holding(path: str, sys: Path = SYS) -> tuple[str, ...]:
    """The real disks under a file or a device node. None for one on the network or in memory."""
    try:
        found = os.stat(path)  # noqa: PTH116
    except OSError:
        return ()
    device = found.st_rdev if stat.S_ISBLK(found.st_mode) else found.st_dev
    return disks_under(f"{os.major(device)}:{os.minor(device)}", sys)


def v2_counts(io_stat: bytes) -> dict[str, Counts]:
    return {
        number.decode(): (int(a), int(b), int(c), int(d))
        for number, a, b, c, d in _V2_LINE.findall(io_stat)
    }


def v1_counts(service_bytes: bytes, serviced: bytes) -> dict[str, Counts]:
    operations = {number: (int(a), int(b)) for number, a, b in _V1_LINES.findall(serviced)}
    return {
        number.decode(): (int(a), int(b), *operations.get(number, (0, 0)))
        for number, a, b in _V1_LINES.findall(service_bytes)
    }


def on_real_disks(counts: Mapping[str, Counts], sys: Path = SYS) -> dict[str, Counts]:
    """The kernel counts a request at every layer that it passes, so layers are never added.

    An encrypted volume writes on its own account, so the larger of the layers' counts is taken.
    """
    real = {number: counts.get(number, _NOTHING) for number in disks(sys)}
    for number in counts.keys() - real.keys():
        if len(under := disks_under(number, sys)) == 1:
            a, b, c, d = map(max, real[under[0]], counts[number])
            real[under[0]] = a, b, c, d
    return real


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
