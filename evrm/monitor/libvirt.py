"""Watches libvirt's guests. One thread polls libvirtd; the loop only ever reads its results."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import libvirt

from evrm.config.libvirt import LibvirtConfig
from evrm.core.contracts import UNKNOWN, Instance, Monitor, Port, Sample
from evrm.core.errors import EngineError, GoneError
from evrm.core.resources import CPU, MEMORY, NET_IN, NET_OUT, Resource
from evrm.monitor.libvirt_process import CpuReader, Process, find_processes
from evrm.platform.libvirt.balloon import STALE_S, BalloonWatch, Report
from evrm.platform.libvirt.domain import KIB, MIGRATING, Description, describe, hold_for_state
from evrm.platform.libvirt.link import (
    LIVE,
    Connection,
    Domain,
    Link,
    OverdueError,
    guest_id,
    is_migrating,
)
from evrm.platform.netdev import port_by_name, read_devices

log = logging.getLogger(__name__)

_POLL_S = 0.4
_DESCRIBE_S = 2.0
_DEADLINE_S = 1.0
# Bulk statistics hear of a moving balloon only once a second, so for this long QEMU is asked.
_MOVING_S = 2.5
_LONGEST_DEADLINE_S = 8.0
# Not the CPU group: its first use makes libvirtd probe the host, for seconds.
_GROUPS = libvirt.VIR_DOMAIN_STATS_STATE | libvirt.VIR_DOMAIN_STATS_BALLOON
_FLAGS = (
    libvirt.VIR_CONNECT_GET_ALL_DOMAINS_STATS_ACTIVE
    | libvirt.VIR_CONNECT_GET_ALL_DOMAINS_STATS_NOWAIT
)


@dataclass(frozen=True)
class _Survey:
    """What changes seldom, and is asked for less often."""

    time_s: float
    description: Description
    migrating: bool
    has_quota: bool


@dataclass(frozen=True)
class _Reading:
    id: str
    name: str
    time_s: float
    stats: Mapping[str, Any]
    survey: _Survey
    report: Report | None  # None if libvirt passed the guest by
    cpu_s: float  # only for a guest whose cgroup cannot be read
    moved_s: float  # when its balloon was last seen to move


@dataclass
class _Guest:
    reading: _Reading
    answered_s: float  # when its QEMU last answered
    process: Process | None = None
    taps: tuple[Port, ...] = ()
    balloon: BalloonWatch = field(default_factory=BalloonWatch)
    has_cgroup: bool = True  # until a reading of it fails
    revision: int = 0


class LibvirtMonitor(Monitor):
    def __init__(self, config: LibvirtConfig) -> None:
        self._config = config
        self._link = Link(config.url)
        self._guests: dict[str, _Guest] = {}
        self._instances: dict[str, Instance] = {}
        self._cpu_readers: dict[str, CpuReader] = {}
        self._devices: tuple[float, Mapping[str, tuple[int, int]]] = (-math.inf, {})
        self._overdue_polls = 0
        self._stopping = threading.Event()
        self._poll()
        self._thread = threading.Thread(target=self._watch, name="libvirt-monitor", daemon=True)
        self._thread.start()

    def instances(self) -> Sequence[Instance]:
        return list(self._instances.values())

    def sample(self, instance: Instance) -> Sample | None:
        if (guest := self._guests.get(instance.id)) is None:
            return None
        reading = guest.reading
        sample = self._from_cgroup(guest)
        guest.has_cgroup = sample is not None
        if sample is None:
            sample = Sample(reading.time_s, reading.cpu_s)
        if counters := self._tap_counters(guest.taps):
            # What a tap sends, the guest receives.
            out_bytes, in_bytes = map(sum, zip(*counters, strict=True))
            sample.used = {NET_IN: in_bytes, NET_OUT: out_bytes}
        # Paging is reported once a second, which the guard would take for one violent moment.
        sample.memory_stall_s = guest.balloon.stall_s
        return _with_memory(sample, guest)

    def glance(self, instance: Instance) -> Sample | None:
        guest = self._guests.get(instance.id)
        if guest is None or (sample := self._from_cgroup(guest)) is None:
            return None
        return _with_memory(sample, guest)

    def cgroup_folders(self, instance: Instance) -> Mapping[str, Path]:
        guest = self._guests.get(instance.id)
        cgroup = guest and guest.process and guest.process.cgroup
        return cgroup.scope.folders if cgroup else {}

    def release(self, instance: Instance) -> None:
        if reader := self._cpu_readers.pop(instance.id, None):
            reader.close()

    def close(self) -> None:
        self._stopping.set()
        self._thread.join(2 * _DEADLINE_S)
        self._link.close()
        while self._cpu_readers:
            self._cpu_readers.popitem()[1].close()

    def _from_cgroup(self, guest: _Guest) -> Sample | None:
        if guest.process is None:
            return None
        id = guest.reading.id
        if id not in self._cpu_readers:
            self._cpu_readers[id] = CpuReader(guest.process.cgroup)
        sample = self._cpu_readers[id].read()
        return None if math.isnan(sample.cpu_s) else sample

    def _tap_counters(self, taps: tuple[Port, ...]) -> list[tuple[int, int]]:
        try:
            if taps and time.monotonic() - self._devices[0] > 0.02:  # once for all guests
                self._devices = (time.monotonic(), read_devices("/proc/thread-self/net/dev"))
            return [self._devices[1][tap.name] for tap in taps]
        except (OSError, KeyError):
            return []

    def _watch(self) -> None:
        while not self._stopping.wait(0 if self._overdue_polls == 1 else _POLL_S):
            try:
                self._poll()
            except Exception as error:  # the thread must outlive a reply that it cannot read
                log.debug("cannot follow libvirt's guests", exc_info=True)
                self._publish(f"cannot follow libvirt's guests: {error!r}")

    def _poll(self) -> None:
        deadline_s = (_DEADLINE_S + 0.02 * len(self._guests)) * 2 ** min(self._overdue_polls, 3)
        try:
            readings = self._link.call(self._read_all, min(deadline_s, _LONGEST_DEADLINE_S))
        except EngineError as error:
            # NOWAIT skips a guest that another call waits for, but the first call to meet a stuck
            # QEMU hangs. It is left hanging, and so the next one passes that guest by.
            self._overdue_polls = self._overdue_polls + 1 if isinstance(error, OverdueError) else 0
            if self._overdue_polls != 1:
                self._publish(f"cannot reach libvirtd: {error}")
            return
        self._overdue_polls = 0
        guests = {reading.id: self._follow(reading) for reading in readings}
        if new := [id for id in guests if id not in self._guests]:
            for id, process in find_processes(new).items():
                guests[id].process = process
        for guest in guests.values():
            guest.taps = _find_taps(guest)
        self._guests = guests
        self._publish(None)

    def _read_all(self, connection: Connection) -> list[_Reading]:
        readings = []
        for domain, stats in connection.getAllDomainStats(_GROUPS, _FLAGS):
            known = self._guests.get(guest_id(domain))
            # Until a guest has started, it has no process and no devices.
            if domain.ID() < 0 or (known is None and _starting(stats)):
                continue
            try:
                readings.append(_read(domain, stats, known))
            except libvirt.libvirtError:  # it has just ended, or libvirtd has
                connection.getLibVersion()
                readings += [known.reading] if known else []
        return readings

    def _follow(self, reading: _Reading) -> _Guest:
        guest = self._guests.get(reading.id) or _Guest(reading, reading.time_s)
        before, guest.reading = guest.reading, reading
        if _tuning(before.survey.description) != _tuning(reading.survey.description):
            guest.revision += 1
        if reading.report:
            guest.answered_s = reading.time_s
            guest.balloon.update(reading.report, reading.time_s)
        return guest

    def _publish(self, fault: str | None) -> None:
        instances = {}
        for id, guest in self._guests.items():
            new, old = self._instance(guest, fault), self._instances.get(id)
            instances[id] = old if old is not None and old == new else new
        self._instances, self.fault = instances, fault

    def _instance(self, guest: _Guest, fault: str | None) -> Instance:
        reading, description = guest.reading, guest.reading.survey.description
        refusals = _refusals(guest)
        floor_bytes = min(self._config.min_memory, description.max_memory_bytes)
        return Instance(
            id=reading.id,
            name=reading.name,
            labels=description.labels,
            started_at_s=guest.process.started_at_s if guest.process else 0.0,
            revision=guest.revision,
            on_hold="libvirtd is away" if fault else _hold(guest),
            refusals=refusals,
            minimums={CPU: self._config.min_cpu, MEMORY: floor_bytes},
            maximums={MEMORY: description.max_memory_bytes},
            balloon=True,
            ports=() if NET_IN in refusals else guest.taps,
            details=description,
        )


def _starting(stats: Mapping[str, Any]) -> bool:
    reasons = (libvirt.VIR_DOMAIN_PAUSED_STARTING_UP, libvirt.VIR_DOMAIN_PAUSED_MIGRATION)
    return stats["state.state"] == libvirt.VIR_DOMAIN_PAUSED and stats["state.reason"] in reasons


def _answered(stats: Mapping[str, Any]) -> bool:
    """Whether libvirt got through to QEMU, instead of passing a busy guest by."""
    return "balloon.rss" in stats or "balloon.last-update" in stats


def _read(domain: Domain, stats: Mapping[str, Any], known: _Guest | None) -> _Reading:
    now_s, last = time.monotonic(), known.reading if known else None
    cpu_s = UNKNOWN if known and known.has_cgroup else domain.info()[4] / 1e9
    survey = last.survey if last else None
    if survey is None or now_s - survey.time_s >= _DESCRIBE_S:
        survey = _survey(domain, stats, survey)
    still = last and last.stats.get("balloon.current") == stats.get("balloon.current")
    moved_s = last.moved_s if last and still else now_s
    report = None
    if _answered(stats):
        report = Report.of(domain.memoryStats() if now_s - moved_s < _MOVING_S else stats)
    return _Reading(guest_id(domain), domain.name(), now_s, stats, survey, report, cpu_s, moved_s)


def _survey(domain: Domain, stats: Mapping[str, Any], last: _Survey | None) -> _Survey:
    migrating = last is not None and last.migrating
    if _answered(stats):  # this call would wait for a busy guest
        migrating = is_migrating(domain)
    has_quota = last is not None and last.has_quota
    if not has_quota:
        with contextlib.suppress(libvirt.libvirtError):
            has_quota = "global_quota" in domain.schedulerParametersFlags(LIVE)
    return _Survey(time.monotonic(), describe(domain.XMLDesc()), migrating, has_quota)


def _tuning(description: Description) -> tuple[object, ...]:
    return (
        description.tuning,
        description.vcpus,
        description.memory_bytes,
        description.stats_period_s,
    )


def _find_taps(guest: _Guest) -> tuple[Port, ...]:
    # In another network namespace, a device of the same name is somebody else's.
    if guest.process is None or not guest.process.shares_our_network:
        return ()
    try:
        return tuple(map(port_by_name, guest.reading.survey.description.taps))
    except GoneError:
        return ()


def _hold(guest: _Guest) -> str | None:
    reading = guest.reading
    if reading.survey.migrating:
        return MIGRATING
    if reading.time_s - guest.answered_s > STALE_S:
        return "its QEMU process is busy or stuck"
    return hold_for_state(reading.stats["state.state"])


def _refusals(guest: _Guest) -> dict[Resource, str]:
    survey = guest.reading.survey
    description = survey.description
    network = description.network_refusal
    if not (network or guest.taps):
        network = "its tap device is not visible; run EVRM in the host's PID and network namespaces"
    reasons = {
        CPU: None if survey.has_quota else "libvirt has no CPU cgroup for it; use qemu:///system",
        MEMORY: description.memory_refusal
        or guest.balloon.refusal(time.monotonic(), description.stats_period_s),
        NET_IN: network,
        NET_OUT: network,
    }
    return {resource: why for resource, why in reasons.items() if why}


def _with_memory(sample: Sample, guest: _Guest) -> Sample:
    reading, balloon = guest.reading, guest.balloon
    # Without a report from QEMU itself, the larger of the last two figures is the safe one.
    heard_bytes = 0 if reading.report else reading.stats.get("balloon.current", 0) * KIB
    size_bytes = max(heard_bytes, balloon.size_bytes)
    sample.resident_bytes = size_bytes or reading.survey.description.memory_bytes
    sample.memory_bytes = balloon.used_bytes(time.monotonic())
    sample.growth_bytes_s = balloon.growth_bytes_s if sample.memory_bytes >= 0 else 0.0
    return sample
