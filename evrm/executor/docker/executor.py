"""Reading and changing a container's limits, under Docker or Podman.

The quota and the memory limit go through the engine's update call. The weight, which changes
often, goes to the cgroup, as do the reservation, cpuset and burst, which the engine either lacks
or cannot unset again.
"""

import math
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from evrm.config.docker import DockerConfig
from evrm.core.contracts import (
    DRIFT,
    KERNEL,
    Executor,
    Instance,
    Limits,
    Sample,
    Settings,
    Target,
    View,
)
from evrm.core.errors import DeferredError, EngineError
from evrm.core.resources import CPU, MEMORY, Resource, show
from evrm.executor import cgroup_files as files
from evrm.executor import disk_files, victims
from evrm.executor.cgroup_files import BURST, CPUSET, QUOTA, RESERVATION, WEIGHT
from evrm.executor.docker import knobs, shares
from evrm.executor.docker.crossing import updatable
from evrm.executor.docker.update import Updates
from evrm.executor.enforced import read_enforced
from evrm.executor.file_knobs import differing
from evrm.executor.scheduler import DEFAULT_PERIOD_US
from evrm.platform.cgroup import CgroupPaths, find_cgroup, least_limit_bytes
from evrm.platform.docker.client import DEFAULT_URL, connect, engine_errors, engine_name
from evrm.platform.docker.stats import sample_from_stats
from evrm.platform.host import parse_cpu_list

_ENGINE_KNOBS = frozenset(("cpu", "weight", "memory"))
_FILE_KNOBS = (QUOTA, WEIGHT, BURST, RESERVATION, CPUSET)


@dataclass(frozen=True)
class _Seen:
    id: str
    host_config: dict[str, Any]
    cgroup: CgroupPaths | None
    settings: Settings


class DockerExecutor(Executor):
    soft_knobs = files.SOFT_KNOBS
    stateless_plan = True

    def __init__(self, config: DockerConfig, proc: Path = Path("/proc")) -> None:
        self.endpoint = config.url or DEFAULT_URL
        self._direct, self._proc = config.cpu_writes == "cgroup", proc
        self._client = connect(self.endpoint)
        with engine_errors(self.endpoint):
            info, version = self._client.info(), self._client.version()
        self._cpu_count: int = info["NCPU"]
        self._podman = engine_name(self.endpoint) == "Podman"
        self._convert = shares.conversion(info, version)
        self._default_shares = shares.default(self._convert)
        self._file_knobs: tuple[str, ...] = _FILE_KNOBS
        self._thread = threading.local()  # a write follows its read on the same thread
        self._updates = Updates(self._client, self.endpoint)
        self._counting = False

    def read(self, id: str, expected: Settings) -> Settings:
        with engine_errors(self.endpoint):
            attrs = self._client.inspect_container(id)
        stored, pid = attrs["HostConfig"], attrs["State"]["Pid"]
        settings = self._stored(stored)
        if cgroup := find_cgroup(pid, id, self._proc):
            settings |= self._read_files(cgroup, settings, expected)
            settings[KERNEL] = read_enforced(cgroup, expected)
            if stored.get("CpuShares"):  # every update writes them, which an idle group refuses
                settings[KERNEL] = replace(settings[KERNEL], can_idle=False)
            settings |= victims.knob(settings[KERNEL].oom_scores)
            # A quota that is neither the engine's nor ours is the owner's, and no drift.
            by_engine = _has_quota(settings) or "cpu" in expected
            if drift := [knob for knob in knobs.drift(settings) if knob != "cpu" or by_engine]:
                settings[DRIFT] = drift
        elif pid:
            settings[KERNEL] = None  # it runs, out of our reach
        self._thread.seen = _Seen(id, stored, cgroup, settings)
        return settings

    def read_back(self, id: str, changes: Settings, expected: Settings) -> Settings:
        seen = self._seen(id)
        in_files = all(knob in self.soft_knobs or disk_files.is_knob(knob) for knob in changes)
        if not (seen.cgroup and in_files):
            return self.read(id, expected)
        # Asking the engine would double the cost of a weight, which changes often.
        rest = {knob: value for knob, value in seen.settings.items() if knob not in changes}
        return rest | self._read_files(seen.cgroup, rest, expected)

    def _stored(self, stored: Mapping[str, Any]) -> Settings:
        # Podman works NanoCpus out from the quota, and ignores it in an update.
        nano_cpus = 0 if self._podman else stored.get("NanoCpus") or 0
        period_us = stored["CpuPeriod"]
        if self._podman or "crun" in (stored.get("Runtime") or ""):
            period_us = period_us or DEFAULT_PERIOD_US  # crun needs one beside a quota
        return {
            "cpu": [nano_cpus, stored["CpuQuota"] or -1, period_us],
            "weight": stored.get("CpuShares") or self._default_shares,
            "memory": [stored["Memory"], stored["MemorySwap"]],
            "cpuset": sorted(set(parse_cpu_list(stored.get("CpusetCpus") or ""))),
            "reservation": stored.get("MemoryReservation") or 0,
        }

    def _read_files(self, cgroup: CgroupPaths, stored: Settings, expected: Settings) -> Settings:
        found = files.read_knobs(cgroup, self._file_knobs)
        # A quota stays with the way that it was first written, by us or by the owner.
        by_hand = QUOTA in found and found[QUOTA][0] > 0 and not _has_quota(stored)
        if QUOTA not in expected and ("cpu" in expected or not (self._direct or by_hand)):
            found.pop(QUOTA, None)
        if QUOTA in found and QUOTA in expected and files.rounds_to(expected[QUOTA], found[QUOTA]):
            found[QUOTA] = expected[QUOTA]
        unpinned = cgroup.v2 and not stored["cpuset"] and found.get(CPUSET) == files.every_cpu()
        if unpinned and expected.get(CPUSET) != found[CPUSET]:
            found[CPUSET] = []
        return found | disk_files.read_knobs(cgroup)

    def limits(self, settings: Settings) -> Limits:
        return knobs.limits(settings, self._convert)

    def implied(self, knob: str, owners: Any, now: Settings) -> Settings:
        return knobs.implied(knob, owners, now, self._convert)

    def not_in_force(
        self, ceiling: Mapping[Resource, float], original: Settings, now: Settings
    ) -> Mapping[Resource, str]:
        return knobs.not_in_force(ceiling, self.limits(original), now)

    def warning(self, id: str) -> str | None:
        return self._updates.warning(id)

    def follow(self, instance: Instance, target: Target, sample: Sample | None, view: View) -> None:
        if not self._counting and (cgroup := getattr(instance.details, "cgroup", None)):
            self._counting = True
            disk_files.start_counting(cgroup)

    def plan(
        self, instance: Instance, target: Target, original: Settings, now: Settings
    ) -> Settings:
        wanted = disk_files.plan(target, original, now)
        if CPU in target.share:
            wanted |= knobs.plan_quota(target, original, now, self._cpu_count)
            wanted |= knobs.plan_weight(target, original, now, self._convert)
            wanted |= knobs.plan_cpuset(target, original, now)
        if MEMORY in target.share:
            wanted |= knobs.plan_memory(target, original, now)
        scores = kernel.oom_scores if (kernel := now.get(KERNEL)) else frozenset()
        return differing(wanted, now) | victims.plan(target, original, now, scores)

    def write(self, id: str, changes: Settings) -> None:
        seen = self._seen(id)
        with victims.writing(seen.cgroup, changes, seen.settings):
            self._write_limits(seen, changes)

    def _write_limits(self, seen: _Seen, changes: Settings) -> None:
        cgroup = seen.cgroup
        if cgroup is None:
            if changes.keys() & _ENGINE_KNOBS:
                self._update(seen, changes)
            return
        # Use may have grown since the decision, and on cgroup v2 a limit under it kills.
        limit_bytes = changes.get("memory", [0])[0]
        in_force_bytes = seen.settings[KERNEL].memory_bytes or math.inf
        if 0 < limit_bytes < in_force_bytes and least_limit_bytes(cgroup) > limit_bytes:
            raise DeferredError("its memory use has passed the new limit")
        wanted = changes
        if changes.get(BURST, math.inf) < seen.settings.get(BURST, 0):
            # The kernel refuses a quota under the burst, whichever of the two is written.
            files.write_knob(cgroup, BURST, changes[BURST])
        if changes.keys() & _ENGINE_KNOBS:
            wanted = seen.settings | changes  # the update writes the stored values over our files
            try:
                self._update(seen, changes)
            except DeferredError:
                if BURST in changes:  # the ledger takes it that nothing was written
                    files.put_knobs(cgroup, {BURST: seen.settings[BURST]})
                raise
            if cgroup.outer and "cpu" in changes and changes["cpu"][:2] == [0, -1]:
                # crun lifts a quota from its own group alone.
                files.put_knobs(cgroup.outer, {QUOTA: changes["cpu"][1:]})
        files.put_knobs(cgroup, {knob: wanted[knob] for knob in _FILE_KNOBS if knob in wanted})
        disk_files.put_knobs(cgroup, wanted)
        # Some v1 kernels accept a soft limit and ignore it.
        doubtful = changes.get(RESERVATION) and not cgroup.v2
        if doubtful and files.read_knobs(cgroup, (RESERVATION,)) == {RESERVATION: 0}:
            self._file_knobs = tuple(knob for knob in _FILE_KNOBS if knob != RESERVATION)

    def _update(self, seen: _Seen, changes: Settings) -> None:
        body: dict[str, Any] = {}
        if "cpu" in changes:
            nano_cpus, quota_us, period_us = changes["cpu"]
            quota = {"CpuQuota": quota_us, "CpuPeriod": period_us}
            body |= {"NanoCpus": nano_cpus} if nano_cpus else quota
        if "weight" in changes:
            body["CpuShares"] = changes["weight"]
        memory = (seen.settings | changes)["memory"]
        # An update without them lifts a swap ban under runc 1.1 and systemd. But where the kernel
        # holds another limit, the stored one may be under what is in use.
        if "memory" in changes or (memory[0] and "memory" not in seen.settings.get(DRIFT, ())):
            body["Memory"], body["MemorySwap"] = memory
        if self._podman:  # it erases a policy that is not sent along
            body["RestartPolicy"] = updatable(seen.host_config)["RestartPolicy"]
        self._updates.post(seen.id, body, seen.host_config, seen.cgroup)

    def way_back(self, id: str, original: Settings, now: Settings) -> tuple[Settings, list[str]]:
        changes, left = differing({k: v for k, v in original.items() if k in now}, now), []
        if KERNEL in now and WEIGHT in original and WEIGHT not in now:
            left.append("its cgroup is out of reach; run `evrm restore` as root on its host")
        limit_bytes, kernel = changes.get("memory", [0])[0], now.get(KERNEL)
        in_force_bytes = (kernel and kernel.memory_bytes) or now["memory"][0]
        if 0 < limit_bytes < in_force_bytes and (used := self._used_bytes(id)) >= limit_bytes:
            changes = {k: v for k, v in changes.items() if k not in ("memory", victims.SCORE)}
            left.append(
                f"memory limit stays at {show('memory', in_force_bytes)}: the owner's is"
                f" {show('memory', limit_bytes)}, and {show('memory', used)} is in use"
            )
        return changes, left

    def owners_value(self, knob: str, original: Any, ours: Sequence[Any], now: Any) -> Any:
        if disk_files.is_caps(knob):
            return disk_files.owners_caps(original, ours, now)
        # A change of the swap allowance or the period alone leaves our limit beside it.
        if knob in ("cpu", "memory") and any(now[:-1] == value[:-1] for value in ours):
            return [*original[:-1], now[-1]]
        return now

    def close(self) -> None:
        self._updates.close()
        self._client.close()

    def _seen(self, id: str) -> _Seen:
        """The read that a change was planned on."""
        if not hasattr(self._thread, "seen") or self._thread.seen.id != id:
            self.read(id, {})
        seen: _Seen = self._thread.seen
        return seen

    def _used_bytes(self, id: str) -> float:
        """What a lower limit could not take from it; 0 for a container that is not running."""
        if cgroup := self._seen(id).cgroup:
            used_bytes = least_limit_bytes(cgroup)
        else:
            with engine_errors(self.endpoint):
                sample = sample_from_stats(self._client.stats(id, stream=False), 0)
            used_bytes = sample.least_bytes if sample else 0
        if math.isnan(used_bytes):
            raise EngineError("cannot read its memory use, so its limit is not lowered")
        return used_bytes


def _has_quota(stored: Settings) -> bool:
    nano_cpus, quota_us, _ = stored["cpu"]
    return bool(nano_cpus or quota_us > 0)
