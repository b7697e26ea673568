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
_MOST_UNREAD = 5


@dataclass(frozen=True)
class CgroupPaths:
    """A cgroup's folder in each tree. A host can have v1 trees and the v2 tree at once."""

    folders: Mapping[str, Path]
    outer: "CgroupPaths | None" = None  # the systemd scope, where crun keeps the limits below it

    @property
    def scope(self) -> "CgroupPaths":
        """The group whose CPU weight the kernel compares with other instances'."""
        return self.outer or self

    def folder(self, controller: str) -> Path | None:
        return self.folders.get(_UNIFIED if self.v2 else controller)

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


def _stall_s(text: bytes) -> float:
    """The total of a pressure file's `some` line."""
    _, found, rest = text.partition(b"total=")
    return float(rest.split(None, 1)[0]) / 1e6 if found else UNKNOWN


class CgroupReader:
    """Reads one cgroup through files that stay open, which costs a tenth of opening them."""

    def __init__(self, paths: CgroupPaths) -> None:
        self.paths = paths
        self._v2 = paths.v2
        self._fds: dict[str, int | None] = {}
        self._alarms: dict[int, int] = {}
        self._alarm_limit_bytes: float | None = None
        self._clock_file = "cpu.stat" if self._v2 else "cpuacct.usage"
        self._usage_file = "memory.current" if self._v2 else "memory.usage_in_bytes"
        self._clock: bytes | None = None
        self._figures = {"resident_bytes": UNKNOWN}  # as last read
        self._unread = 0  # ticks since memory.stat was read

    def sample(self) -> Sample:
        return self._read(thorough=True)

    def glance(self) -> Sample:
        """One small read for an instance that has not run, since it cannot have taken memory."""
        return self._read(thorough=False)

    def _read(self, thorough: bool) -> Sample:
        now_s, clock = time.monotonic(), self._text(self._clock_file)
        ran, self._clock = clock != self._clock or not clock, clock
        figures = self._figures
        if ran or thorough:
            resident_bytes = _number(self._text(self._usage_file))
            change_bytes = abs(resident_bytes - figures["resident_bytes"])
            # memory.stat is the dearest file, and its figures move little unless the total does.
            self._unread += thorough
            if not change_bytes < (1 if thorough else MIB) or self._unread > _MOST_UNREAD:
                figures["memory_bytes"] = self._working_set(resident_bytes)
                figures["resident_bytes"], self._unread = resident_bytes, 0
            if ran or self._unread == 0:
                self._read_counters(clock)
        return Sample(now_s, **figures)

    def _working_set(self, resident_bytes: float) -> float:
        key = b"inactive_file" if self._v2 else b"total_inactive_file"
        memory_bytes = resident_bytes - _field(self._text("memory.stat"), key)
        return 0.0 if memory_bytes < 0 else memory_bytes

    def _read_counters(self, clock: bytes) -> None:
        stat = clock if self._v2 else self._text("cpu.stat")
        events = self._text("memory.events" if self._v2 else "memory.oom_control")
        self._figures.update(
            cpu_s=_field(clock, b"usage_usec") / 1e6 if self._v2 else _number(clock) / 1e9,
            periods=_field(stat, b"nr_periods"),
            throttled_periods=_field(stat, b"nr_throttled"),
            cpu_stall_s=_stall_s(self._text("cpu.pressure")),
            memory_stall_s=_stall_s(self._text("memory.pressure")),
            oom_kills=_field(events, b"oom_kill"),
        )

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
