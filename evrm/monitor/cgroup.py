"""A process's cgroup, on v1 or v2: where it is, and its figures."""

import contextlib
import functools
import os
import re
import select
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from evrm.backend import UNKNOWN, Sample
from evrm.resources import MIB

_UNIFIED = ""  # the v2 tree's name in /proc/<pid>/cgroup


@dataclass(frozen=True)
class CgroupPaths:
    """A cgroup's folder in each tree. A host can have v1 trees and the v2 tree at once."""

    folders: Mapping[str, Path]

    @property
    def v2(self) -> bool:
        return "memory" not in self.folders and "cpu" not in self.folders

    def file(self, name: str) -> Path | None:
        """Where a file such as cpu.stat would be, going by its prefix."""
        tree = _UNIFIED if self.v2 or name.endswith(".pressure") else name.partition(".")[0]
        folder = self.folders.get(tree)
        return folder / name if folder else None

    def read(self, name: str) -> str | None:
        try:
            return path.read_text().strip() if (path := self.file(name)) else None
        except OSError:
            return None


def find_cgroup(pid: int, marker: str, proc: Path = Path("/proc")) -> CgroupPaths | None:
    """The cgroup of `pid` whose own name holds `marker`, such as a container's id.

    Going by the marker climbs out of a nested init's subgroups, and makes sure that a reused
    process id, or one from another machine, never leads to somebody else's cgroup.
    """
    try:
        lines = (proc / str(pid) / "cgroup").read_text().splitlines()
        mounts = _mounts(proc)
    except OSError:
        return None
    folders = {}
    for line in lines:
        _, trees, path = line.split(":", 2)
        parts = PurePosixPath(path).parts
        depth = next((i for i, part in enumerate(parts) if marker in part), None)
        for tree in trees.split(",") if depth is not None else ():
            with contextlib.suppress(KeyError, ValueError):
                root, mount_point = mounts[tree]
                folder = mount_point / PurePosixPath(*parts[: (depth or 0) + 1]).relative_to(root)
                if folder.is_dir():
                    folders[tree] = folder
    return CgroupPaths(folders) if folders else None


@functools.cache
def _mounts(proc: Path) -> dict[str, tuple[str, Path]]:
    mounts: dict[str, tuple[str, Path]] = {}
    for line in (proc / "self/mountinfo").read_text(errors="replace").splitlines():
        mount, _, source = line.partition(" - ")
        kind, *_, options = source.split()
        if kind in ("cgroup", "cgroup2"):
            root, point = mount.split()[3:5]
            point = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), point)
            for tree in options.split(",") if kind == "cgroup" else [_UNIFIED]:
                mounts.setdefault(tree, (root, Path(point)))
    return mounts


def _field(text: bytes, key: bytes) -> float:
    """The number after `key` at the start of a line. Keys come in any order."""
    start = (b"\n" + text).find(b"\n" + key + b" ")
    return float(text[start:].split(None, 2)[1]) if start >= 0 else UNKNOWN


def _number(text: bytes) -> float:
    return float(text) if text else UNKNOWN


def _stall_s(text: bytes, line: int) -> float:
    """The total of a pressure file's `some` (0) or `full` (1) line."""
    totals = text.split(b"total=")[1:]
    return float(totals[line].split(None, 1)[0]) / 1e6 if len(totals) > line else UNKNOWN


class CgroupReader:
    """Reads one cgroup through files that stay open, which costs a tenth of opening them."""

    def __init__(self, paths: CgroupPaths) -> None:
        self.paths = paths
        self._v2 = paths.v2
        self._fds: dict[str, int | None] = {}
        self._alarms: dict[int, int] = {}
        self._alarm_limit_bytes: float | None = None
        self._last = Sample(0.0)

    def sample(self) -> Sample:
        sample = self._read(everything=True)
        sample.cpu_stall_s = _stall_s(self._text("cpu.pressure"), 0)
        return sample

    def glance(self) -> Sample:
        """Two small reads for an instance that is quiet, and the rest only when those moved."""
        return self._read(everything=False)

    def _read(self, everything: bool) -> Sample:
        last, now_s = self._last, time.monotonic()
        if self._v2:
            stat = self._text("cpu.stat")
            cpu_s = _field(stat, b"usage_usec") / 1e6
            resident_bytes = _number(self._text("memory.current"))
        else:
            cpu_s = _number(self._text("cpuacct.usage")) / 1e9
            resident_bytes = _number(self._text("memory.usage_in_bytes"))
        moved = abs(resident_bytes - last.resident_bytes) >= MIB
        if cpu_s == last.cpu_s and not (everything or moved):
            last.time_s = now_s
            return Sample(now_s, cpu_s, last.periods, last.throttled_periods, UNKNOWN,
                          last.memory_bytes, last.resident_bytes, last.memory_stall_s,
                          last.oom_kills)  # fmt: skip
        if not self._v2:
            stat = self._text("cpu.stat")
        if everything or moved or last.time_s == 0:
            key = b"inactive_file" if self._v2 else b"total_inactive_file"
            memory_bytes = resident_bytes - _field(self._text("memory.stat"), key)
            memory_bytes = 0.0 if memory_bytes < 0 else memory_bytes
        else:
            memory_bytes, resident_bytes = last.memory_bytes, last.resident_bytes
        events = self._text("memory.events" if self._v2 else "memory.oom_control")
        self._last = Sample(
            now_s,
            cpu_s=cpu_s,
            periods=_field(stat, b"nr_periods"),
            throttled_periods=_field(stat, b"nr_throttled"),
            memory_bytes=memory_bytes,
            resident_bytes=resident_bytes,
            memory_stall_s=_stall_s(self._text("memory.pressure"), 0),
            oom_kills=_field(events, b"oom_kill"),
        )
        return Sample(*(getattr(self._last, name) for name in Sample.__slots__))

    def alarm_fds(self, limit_bytes: float) -> Mapping[int, int]:
        """Descriptors that the kernel marks when memory nears `limit_bytes`, stalls or runs out."""
        if limit_bytes != self._alarm_limit_bytes and not (self._v2 and self._alarms):
            self._close_alarms()
            self._alarm_limit_bytes = limit_bytes
            with contextlib.suppress(OSError):  # polling covers for it
                if self._v2:
                    self._watch_v2()
                elif limit_bytes < 2**62:
                    self._watch_v1(limit_bytes)
        return self._alarms

    def _watch_v2(self) -> None:
        events = os.open(self.paths.file("memory.events") or "", os.O_RDONLY | os.O_NONBLOCK)
        self._alarms[events] = select.POLLPRI
        pressure = os.open(self.paths.file("memory.pressure") or "", os.O_RDWR | os.O_NONBLOCK)
        try:
            os.write(pressure, b"some 100000 2000000\0")
        except OSError:
            os.close(pressure)
            raise
        self._alarms[pressure] = select.POLLPRI

    def _watch_v1(self, limit_bytes: float) -> None:
        event = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._alarms[event] = select.POLLIN
        control = self.paths.folders.get("memory", Path("/nonexistent")) / "cgroup.event_control"
        usage, oom = self._fd("memory.usage_in_bytes"), self._fd("memory.oom_control")
        control.write_text(f"{event} {usage} {int(limit_bytes * 0.8)}")
        control.write_text(f"{event} {oom}")

    def _fd(self, name: str) -> int | None:
        if name not in self._fds:
            try:
                self._fds[name] = os.open(self.paths.file(name) or "", os.O_RDONLY)
            except OSError:
                self._fds[name] = None
        return self._fds[name]

    def _text(self, name: str) -> bytes:
        fd = self._fd(name)
        try:
            return b"" if fd is None else os.pread(fd, 8192, 0)
        except OSError:  # the cgroup was removed
            return b""

    def _close_alarms(self) -> None:
        for fd in self._alarms:
            os.close(fd)
        self._alarms = {}

    def close(self) -> None:
        self._close_alarms()
        for fd in self._fds.values():
            if fd is not None:
                os.close(fd)
        self._fds = {}
