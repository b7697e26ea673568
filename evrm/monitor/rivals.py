"""Who competes with whom for the CPUs, and how much of them nobody wanted."""

import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from evrm.core.contracts import Backend, Instance
from evrm.core.observation import CpuGroup
from evrm.core.resources import CPU
from evrm.monitor.siblings import Siblings
from evrm.platform import host
from evrm.platform.cgroup import CgroupPaths


class Rivals:
    def __init__(self) -> None:
        self._readers: dict[str, Siblings] = {}  # by the parent cgroup
        self._idle = (time.monotonic(), host.idle_cpu_s())

    def read(self, instances: Mapping[str, tuple[Backend, Instance]]) -> list[CpuGroup]:
        """Group the instances, by their keys, whose weights the kernel compares."""
        idle_cores, earlier, self._readers = self._idle_cores(), self._readers, {}
        members: dict[str, dict[str, str]] = defaultdict(dict)  # parent -> key -> cgroup's name
        for key, (backend, instance) in instances.items():
            folders = backend.monitor.cgroup_folders(instance)
            folder = folders.get("cpu") or folders.get("")
            parent, _, name = str(folder or f"{backend.name}/").rpartition("/")
            members[parent][key] = name
            if folder and parent not in self._readers:
                self._readers[parent] = earlier.get(parent) or _siblings_of(folders)
        groups = []
        for parent, names in members.items():
            reader, (backend, _) = self._readers.get(parent), instances[next(iter(names))]
            cpus = (reader and reader.cpus()) or idle_cores
            # This machine's figures say nothing of a remote engine's host.
            local = CPU not in (backend.monitor.pool(frozenset()) or {})
            spare_cores = sum(idle_cores.get(cpu, 0) for cpu in cpus) * local
            siblings = reader.read(set(names.values())) if reader else None
            groups.append(CpuGroup(list(names), siblings, spare_cores))
        return groups

    def total_cpu_s(self) -> float:
        """The CPU time of all groups that are in sight, at the cost of one read for each."""
        return sum(reader.total_cpu_s() for reader in self._readers.values())

    def _idle_cores(self) -> dict[int, float]:
        (before_s, before), self._idle = self._idle, (time.monotonic(), host.idle_cpu_s())
        elapsed_s = max(self._idle[0] - before_s, 0.01)
        return {cpu: (s - before.get(cpu, s)) / elapsed_s for cpu, s in self._idle[1].items()}


def _siblings_of(folders: Mapping[str, Path]) -> Siblings:
    return Siblings(CgroupPaths({tree: path.parent for tree, path in folders.items()}))
