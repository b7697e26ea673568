"""Following and reading instances that are cgroup v2 folders: units, or a root's children."""

import logging
import os
import threading
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from evrm.core.contracts import Instance, Monitor, Sample
from evrm.core.errors import EvrmError, GoneError
from evrm.core.resources import CPU, MEMORY
from evrm.monitor.oom_counts import OomCounts
from evrm.platform import block
from evrm.platform.cgroup import CgroupReader, read_text
from evrm.platform.groups import engine_of, holds_us, paths_of

log = logging.getLogger(__name__)

_SCAN_S = 1.0
# Nobody announces a change to these, so they are compared at each scan.
_SETTINGS = ("cpu.max", "cpu.weight", "cpuset.cpus", "memory.low", "memory.max", "io.max")


@dataclass(frozen=True)
class Group:
    folder: Path
    inode: int  # tells it from an earlier folder of that name


class GroupMonitor(Monitor):
    """A thread scans the folders; figures come straight from the kernel."""

    def __init__(self) -> None:
        self.resources = (CPU, MEMORY, *block.resources())
        self.weighted = block.weighted_resources()
        self._instances: dict[Group, Instance] = {}
        self._settings: dict[Group, list[object]] = {}
        self._readers: dict[str, tuple[Group, CgroupReader]] = {}
        self._oom_counts = OomCounts(
            lambda gone: self._ended_by_kill(self._instances[Group(*gone)])
        )
        self._kills_read: dict[Group, float] = {}  # at the start, or by the last sample
        self._oom_ended: deque[Instance] = deque(maxlen=1000)
        self._closed = threading.Event()
        self._scan()
        self._kills_read = {Group(*each): n for each, n in self._oom_counts.children.items()}
        threading.Thread(target=self._follow, name="groups", daemon=True).start()

    @abstractmethod
    def _groups(self) -> Iterable[Group]: ...

    @abstractmethod
    def _describe(self, group: Group) -> Instance:
        """Asked once for each group, and not on the loop."""

    def _generation(self) -> int:
        """A new value means that any settings may have changed, though their files have not."""
        return 0

    def _ended_by_kill(self, instance: Instance) -> bool:
        """Whether its manager says so."""
        return False

    def instances(self) -> Sequence[Instance]:
        return list(self._instances.values())

    def sample(self, instance: Instance) -> Sample | None:
        sample = self._reader(instance).sample()
        if sample.oom_kills >= 0:  # unknown once the folder has gone
            self._kills_read[instance.details] = sample.oom_kills
        return sample

    def glance(self, instance: Instance) -> Sample | None:
        return self._reader(instance).glance()

    def rest_check(self, instance: Instance) -> Callable[[], bool]:
        return self._reader(instance).at_rest

    def cgroup_folders(self, instance: Instance) -> Mapping[str, Path]:
        return self._reader(instance).paths.folders

    def alarm_fds(self, instance: Instance, limit_bytes: float) -> Mapping[int, int]:
        return self._reader(instance).alarm_fds(limit_bytes)

    def oom_ended(self) -> Sequence[Instance]:
        return [self._oom_ended.popleft() for _ in range(len(self._oom_ended))]

    def release(self, instance: Instance) -> None:
        if opened := self._readers.pop(instance.id, None):
            opened[1].close()

    def close(self) -> None:
        self._closed.set()
        while self._readers:
            self._readers.popitem()[1][1].close()

    def _reader(self, instance: Instance) -> CgroupReader:
        group: Group = instance.details
        opened = self._readers.get(instance.id)
        if opened is None or opened[0] != group:
            self.release(instance)
            opened = self._readers[instance.id] = (group, CgroupReader(paths_of(group.folder)))
        return opened[1]

    def _follow(self) -> None:
        while not self._closed.wait(_SCAN_S):
            try:
                self._scan()
                self.fault = None
            except EvrmError as error:
                self.fault = str(error)
            except Exception as error:  # or the thread would end, and nobody would know
                if not self.fault:
                    log.exception("unexpected failure")
                self.fault = f"unexpected failure: {error!r}"

    def _scan(self) -> None:
        instances, generation = {}, self._generation()
        settings: dict[Group, list[object]] = {}
        for group in self._groups():
            try:
                instance = self._instances.get(group) or _guarded(self._describe(group))
            except GoneError:
                continue
            if instance.id in self._readers:  # it is managed
                settings[group] = [generation, *(read_text(group.folder / n) for n in _SETTINGS)]
                if settings[group] != self._settings.get(group):
                    instance = replace(instance, revision=instance.revision + 1)
            instances[group] = instance
        present = {(group.folder, group.inode) for group in instances}
        for gone, kills in self._oom_counts.ended(present).items():
            if kills > self._kills_read.pop(Group(*gone), 0):
                self._oom_ended.append(self._instances[Group(*gone)])
        self._instances, self._settings = instances, settings


def children(folder: Path) -> list[Group]:
    try:
        with os.scandir(folder) as entries:
            return [Group(Path(each.path), each.inode()) for each in entries if each.is_dir()]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise EvrmError(f"cannot list {folder}: {error.strerror}; run as root") from None


def _guarded(instance: Instance) -> Instance:
    folder: Path = instance.details.folder
    if engine := engine_of(folder):
        # Not even by its exact name: the engine would undo our changes, or our other backend.
        refusals = dict.fromkeys(
            (CPU, MEMORY, *block.resources()), f"it belongs to {engine}; manage it through that"
        )
        return replace(instance, exact_only=f"it belongs to {engine}", refusals=refusals)
    return replace(instance, exact_only="EVRM runs in it") if holds_us(folder) else instance
