"""A pod container's cgroup and figures. Read only: the kubelet alone writes to these."""

import contextlib
import math
import os
import re
import time
from pathlib import Path

from evrm.core.contracts import UNKNOWN, Sample
from evrm.core.resources import CPU, MEMORY, NET_IN, NET_OUT, Resource
from evrm.platform.cgroup import CgroupPaths, CgroupReader
from evrm.platform.netdev import namespace_traffic

# <id> with the cgroupfs driver; cri-containerd-<id>.scope, crio-<id>.scope and such with systemd.
_CONTAINER = re.compile(r"(?!crio-conmon-)(?:.*[-:])?([0-9a-f]{64})(?:\.scope)?")
_POD = re.compile(r"pod[0-9a-f_-]{32,36}")
_V1_TREES = {"cpu": "cpu", "cpuacct": "cpuacct", "memory": "memory", "": "unified"}
_SEARCH_AGAIN_S = 30.0


class CgroupFinder:
    """The API names no process, so containers are found by their id, in one walk for all."""

    def __init__(self, root: Path = Path("/sys/fs/cgroup")) -> None:
        v2 = (root / "cgroup.controllers").exists()
        self._trees = {"": root} if v2 else {tree: root / name for tree, name in _V1_TREES.items()}
        self._top = root if v2 else root / "memory"
        self._found: dict[str, str | None] = {}
        self._searched_at_s = -math.inf

    def find(self, runtime_id: str) -> CgroupPaths | None:
        stale = time.monotonic() - self._searched_at_s > _SEARCH_AGAIN_S
        if runtime_id not in self._found or (stale and self._found[runtime_id] is None):
            missing = [] if stale else [id for id, path in self._found.items() if path is None]
            self._found = dict.fromkeys([*missing, runtime_id]) | self._walk()
            self._searched_at_s = time.monotonic()
        if (path := self._found.get(runtime_id)) is None:
            return None
        folders = {tree: top / path for tree, top in self._trees.items() if (top / path).is_dir()}
        if not folders:
            return None
        # Under CRI-O, crun keeps the processes and limits in a group inside the scope.
        inner = {tree: at / "container" for tree, at in folders.items() if at.suffix == ".scope"}
        inner = {tree: at for tree, at in inner.items() if at.is_dir()}
        scope = CgroupPaths(folders)
        return CgroupPaths(folders | inner, scope) if inner else scope

    def _walk(self) -> dict[str, str]:
        found = {}
        for folder, children, _ in os.walk(self._top):
            if (match := _CONTAINER.fullmatch(Path(folder).name)) and _POD.search(folder):
                found[match[1]] = os.path.relpath(folder, self._top)
                children.clear()  # what a container makes inside its own cgroup proves nothing
        return found


def resident_bytes(paths: CgroupPaths | None) -> float:
    if paths is None:
        return UNKNOWN
    with contextlib.closing(CgroupReader(paths)) as reader:
        return reader.sample().resident_bytes


class Gauge:
    """Reads one container, and keeps the figures that sizing needs."""

    def __init__(self, runtime_id: str, paths: CgroupPaths, counts_traffic: bool) -> None:
        self.runtime_id = runtime_id
        self.reader = CgroupReader(paths)
        self.throttle_ratio = 0.0
        self.resident_bytes = UNKNOWN
        self.usage: dict[Resource, float] = {}
        self._counts_traffic = counts_traffic
        self._pid = 0
        self._last: Sample | None = None

    def sample(self) -> Sample | None:
        sample, last = self.reader.sample(), self._last
        self.resident_bytes = sample.resident_bytes
        if math.isnan(sample.cpu_s):
            return None
        if last and (periods := sample.periods - last.periods) > 0:
            self.throttle_ratio = (sample.throttled_periods - last.throttled_periods) / periods
        else:
            self.throttle_ratio = 0.0
        self.usage = {MEMORY: sample.memory_bytes}
        if last and sample.time_s > last.time_s:
            self.usage[CPU] = (sample.cpu_s - last.cpu_s) / (sample.time_s - last.time_s)
        self._last = sample
        if self._counts_traffic and (traffic := self._traffic()):
            sample.used = {NET_IN: traffic[0], NET_OUT: traffic[1]}
        return sample

    def limit_moved(self) -> None:
        """Throttling under the old limit says nothing about the new one."""
        self.throttle_ratio, self._last = 0.0, None

    def _traffic(self) -> tuple[int, int] | None:
        try:
            if not self._pid:
                # Without hostPID the list is empty or all zeros, and traffic stays unknown.
                procs = next(iter(self.reader.paths.folders.values())) / "cgroup.procs"
                self._pid = min(map(int, procs.read_text().split()), default=0)
            return namespace_traffic(self._pid)
        except OSError:
            self._pid = 0
            return None
