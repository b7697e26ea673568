"""Changing a container's limits.

`cpu`, `weight` and `memory` are knobs of `docker update`. The reservation, cpuset and burst are
written to the cgroup, since Docker either lacks them or cannot unset them again.
"""

import contextlib
import math
import re
from pathlib import Path
from typing import Any

from evrm.backend import DRIFT, Executor, Instance, Limits, Settings, Target
from evrm.config.docker import DockerConfig
from evrm.docker_client import DEFAULT_URL, connect, engine_errors
from evrm.errors import DeferredError, EngineError
from evrm.executor import cgroup as files
from evrm.executor import scheduler
from evrm.executor.cgroup import BURST, CPUSET, LIMIT, QUOTA, RESERVATION, WEIGHT
from evrm.executor.docker_update import Updates
from evrm.monitor.cgroup import CgroupPaths, CgroupReader, find_cgroup
from evrm.monitor.docker_stats import sample_from_stats
from evrm.resources import CPU, LATENCY, MEMORY, MIB
from evrm.units import show

_DEFAULT_PERIOD_US = 100_000
_MOST_BURST_US = 50_000
_LEAST_MEMORY_BYTES = 6 * MIB
_FILE_KNOBS = (QUOTA, WEIGHT, BURST, RESERVATION, CPUSET)  # in the order of writing


class DockerExecutor(Executor):
    def __init__(self, config: DockerConfig, proc: Path = Path("/proc")) -> None:
        self.endpoint = config.url or DEFAULT_URL
        self._direct, self._proc = config.cpu_writes == "cgroup", proc
        self._client = connect(self.endpoint)
        with engine_errors(self.endpoint):
            info, version = self._client.info(), self._client.version()
        self._cpu_count: int = info["NCPU"]
        self._v2 = info.get("CgroupVersion") == "2"
        self._default_shares = 2598 if self._v2 and _converts_linearly(version) else 1024
        self._file_knobs: tuple[str, ...] = _FILE_KNOBS
        self._cgroups: dict[str, CgroupPaths] = {}
        self._seen: dict[str, dict[str, Any]] = {}
        self._updates = Updates(self._client, self.endpoint)

    def read(self, id: str, expected: Settings) -> Settings:
        self._cgroups.pop(id, None)
        with engine_errors(self.endpoint):
            attrs = self._client.inspect_container(id)
        stored = self._seen[id] = attrs["HostConfig"]
        shares = stored.get("CpuShares") or self._default_shares
        settings: Settings = {
            "cpu": [stored.get("NanoCpus") or 0, stored["CpuQuota"] or -1, stored["CpuPeriod"]],
            "weight": shares,
            "memory": [stored["Memory"], stored["MemorySwap"]],
        }
        if cgroup := find_cgroup(attrs["State"]["Pid"], id, self._proc):
            if len(self._cgroups) > 64:  # only needed until the write that follows this read
                self._cgroups.clear()
            self._cgroups[id] = cgroup
            # Until it is restored, a container stays with the way that it was first written.
            direct = (self._direct and "cpu" not in expected) or QUOTA in expected
            knobs = tuple(k for k in self._file_knobs if direct or k != QUOTA)
            settings |= files.read_knobs(cgroup, knobs)
            if drift := _drift(cgroup, settings):
                settings[DRIFT] = drift
        return settings

    def limits(self, settings: Settings) -> Limits:
        return Limits(
            cpu_cores=_cores([0, *settings[QUOTA]] if QUOTA in settings else settings["cpu"]),
            memory_bytes=settings["memory"][0] or math.inf,
            reservation_bytes=max(settings.get(RESERVATION, 0), 0),
            weight=scheduler.relative_weight(settings[WEIGHT], self._v2)
            if WEIGHT in settings
            else settings["weight"] / self._default_shares,
            cpu_count=len(settings.get(CPUSET, ())) or math.inf,
        )

    def plan(
        self, instance: Instance, target: Target, original: Settings, now: Settings
    ) -> Settings:
        wanted: Settings = {}
        if CPU in target.share:
            wanted |= self._plan_cpu(target, original, now)
        if MEMORY in target.share:
            wanted |= _plan_memory(target, original, now)
        drifted = now.get(DRIFT, ())
        return {k: value for k, value in wanted.items() if value != now[k] or k in drifted}

    def _plan_cpu(self, target: Target, original: Settings, now: Settings) -> Settings:
        direct = QUOTA in now
        nano_cpus, _, period_us = [0, *now[QUOTA]] if direct else now["cpu"]
        cores, quota_us = min(target.ceiling[CPU], self._cpu_count), -1
        if math.isfinite(target.ceiling[CPU]) or nano_cpus:
            quota_us = scheduler.quota_us(cores, period_us or _DEFAULT_PERIOD_US)
        planned: Settings = {}
        if direct:
            planned[QUOTA] = [quota_us, period_us]
        else:
            by_nano_cpus = [quota_us * 10_000, *now["cpu"][1:]]
            planned["cpu"] = by_nano_cpus if nano_cpus else [0, quota_us, period_us]
        knob, v2 = (WEIGHT, self._v2) if WEIGHT in now else ("weight", False)
        planned[knob] = scheduler.weight(target.weight, original[knob], now[knob], v2)
        if BURST in now:
            burst_us = _MOST_BURST_US if target.rank <= LATENCY else 0
            if direct:  # any `docker update` rewrites the stored quota, which a burst may not pass
                burst_us = round(min(burst_us, _cores(now["cpu"]) * period_us))
            planned[BURST] = min(max(burst_us, original[BURST]), max(quota_us, 0))
        if CPUSET in now:
            # The owner's own pinning is only ever narrowed.
            owners = original[CPUSET]
            cpus = [cpu for cpu in target.cpus or () if cpu in owners or not owners]
            planned[CPUSET] = cpus or owners
        return planned

    def write(self, id: str, changes: Settings) -> None:
        cgroup = self._cgroup(id)
        # Use may have grown since the decision, and on cgroup v2 a limit under it kills.
        if cgroup and "memory" in changes and _working_set_bytes(cgroup) > changes["memory"][0]:
            raise DeferredError("its memory use has passed the new limit")
        if cgroup and BURST in changes:
            # The kernel refuses a quota under the burst, whichever of the two is written.
            files.write_knob(cgroup, BURST, 0)
        if changes.keys() & {"cpu", "weight", "memory"}:
            self._update(id, changes)
        if cgroup:
            self._write_files(cgroup, changes)

    def _write_files(self, cgroup: CgroupPaths, changes: Settings) -> None:
        for knob in _FILE_KNOBS:
            if knob in changes:
                files.write_knob(cgroup, knob, changes[knob])
        # Some v1 kernels accept a soft limit and ignore it.
        doubtful = changes.get(RESERVATION) and not cgroup.v2
        if doubtful and files.read_knobs(cgroup, (RESERVATION,)) == {RESERVATION: 0}:
            self._file_knobs = tuple(knob for knob in _FILE_KNOBS if knob != RESERVATION)

    def _update(self, id: str, changes: Settings) -> None:
        body: dict[str, int] = {}
        if "cpu" in changes:
            nano_cpus, quota_us, period_us = changes["cpu"]
            quota = {"CpuQuota": quota_us, "CpuPeriod": period_us}
            body |= {"NanoCpus": nano_cpus} if nano_cpus else quota
        if "weight" in changes:
            body["CpuShares"] = changes["weight"]
        if "memory" in changes:
            body["Memory"], body["MemorySwap"] = changes["memory"]
        self._updates.post(id, body, self._seen.get(id), self._cgroups.get(id))

    def way_back(self, id: str, original: Settings, now: Settings) -> tuple[Settings, list[str]]:
        changes = {k: v for k, v in original.items() if k in now and now[k] != v}
        limit_bytes = changes.get("memory", [0])[0]
        if 0 < limit_bytes < now["memory"][0] and (used := self._used_bytes(id)) >= limit_bytes:
            del changes["memory"]
            return changes, [
                f"memory limit stays at {show('memory', now['memory'][0])}: the owner's is"
                f" {show('memory', limit_bytes)}, and {show('memory', used)} is in use"
            ]
        return changes, []

    def owners_value(self, knob: str, original: Any, ours: Any, now: Any) -> Any:
        # A change of the swap allowance or the period alone leaves our limit beside it.
        if knob in ("cpu", "memory") and now[:-1] == ours[:-1]:
            return [*original[:-1], now[-1]]
        return now

    def reclaim(self, id: str, amount_bytes: int) -> None:
        if self._v2 and (cgroup := self._cgroup(id)):
            with contextlib.suppress(EngineError):  # it fails when there is less to take
                files.write_file(cgroup, "memory.reclaim", str(amount_bytes))

    def close(self) -> None:
        self._updates.close()
        self._client.close()

    def _cgroup(self, id: str) -> CgroupPaths | None:
        if cgroup := self._cgroups.get(id):
            return cgroup
        with engine_errors(self.endpoint):
            return find_cgroup(self._client.inspect_container(id)["State"]["Pid"], id, self._proc)

    def _used_bytes(self, id: str) -> float:
        """The working set now; 0 for a container that is not running."""
        if cgroup := self._cgroup(id):
            used_bytes = _working_set_bytes(cgroup)
        else:
            with engine_errors(self.endpoint):
                sample = sample_from_stats(self._client.stats(id, stream=False), 0)
            used_bytes = sample.memory_bytes if sample else 0
        if math.isnan(used_bytes):
            raise EngineError("cannot read its memory use, so its limit is not lowered")
        return used_bytes


def _working_set_bytes(cgroup: CgroupPaths) -> float:
    with contextlib.closing(CgroupReader(cgroup)) as reader:
        return reader.sample().memory_bytes


def _plan_memory(target: Target, original: Settings, now: Settings) -> Settings:
    planned: Settings = {}
    owner_bytes, owner_swap_bytes = original["memory"]
    if owner_bytes and math.isfinite(target.ceiling[MEMORY]):
        limit_bytes = max(int(target.ceiling[MEMORY]), _LEAST_MEMORY_BYTES)
        # MemorySwap is memory plus swap: keep the owner's allowance, the difference.
        allowance_bytes = owner_swap_bytes - owner_bytes
        swap_bytes = limit_bytes + allowance_bytes if owner_swap_bytes > 0 else owner_swap_bytes
        planned["memory"] = [limit_bytes, swap_bytes]
    if RESERVATION in now and original[RESERVATION] >= 0:
        wanted_bytes = max(math.ceil(target.share[MEMORY] / MIB) * MIB, original[RESERVATION])
        if not now[RESERVATION] / scheduler.COARSE < wanted_bytes < now[RESERVATION] * 1.1:
            planned[RESERVATION] = wanted_bytes
    return planned


def _cores(cpu: list[int]) -> float:
    nano_cpus, quota_us, period_us = cpu
    if nano_cpus:
        return nano_cpus / 1e9
    return quota_us / (period_us or _DEFAULT_PERIOD_US) if quota_us > 0 else math.inf


def _drift(cgroup: CgroupPaths, settings: Settings) -> list[str]:
    """The engine's knobs whose cgroup files say something else, as after a systemd reload."""
    kernel = files.read_knobs(cgroup, (QUOTA, LIMIT), writable=False)
    drifted = []
    if QUOTA in kernel and QUOTA not in settings:
        in_force = _cores([0, *kernel[QUOTA]])
        drifted += [] if math.isclose(in_force, _cores(settings["cpu"]), abs_tol=1e-3) else ["cpu"]
    if LIMIT in kernel and abs(kernel[LIMIT] - settings["memory"][0]) >= MIB:
        drifted.append("memory")
    return drifted


def _converts_linearly(version: dict[str, Any]) -> bool:
    """Whether the runtime maps 1024 shares to a v2 weight of 39, not to the default of 100."""
    first_fixed = {"runc": (1, 3, 2), "crun": (1, 23)}
    return any(
        tuple(map(int, re.findall(r"\d+", part["Version"])[:3])) < first_fixed[part["Name"]]
        for part in version.get("Components") or ()
        if part.get("Name") in first_fixed
    )
