"""Changing a running guest's limits. Its stored definition is never touched."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from evrm.config.libvirt import LibvirtConfig
from evrm.core.contracts import Entry, Executor, Instance, Limits, Sample, Settings, Target, View
from evrm.core.errors import DeferredError, EngineError, GoneError
from evrm.core.resources import CPU, MEMORY, MIB, show
from evrm.executor.disk_files import owners_caps
from evrm.executor.libvirt import balloon, cpu, disks, record
from evrm.executor.libvirt.balloon import PERIOD, SIZE, STATS_PERIOD_S, Move
from evrm.executor.libvirt.vcpus import OFFLINE, PLUGGED, Scaling, count_offline, set_offline
from evrm.platform import host
from evrm.platform.libvirt.balloon import Report
from evrm.platform.libvirt.domain import MIGRATING, Description, describe, hold_for_state
from evrm.platform.libvirt.link import LIVE, Domain, Link, is_migrating, running

log = logging.getLogger(__name__)

T = TypeVar("T")

_DEADLINE_S = 5.0
_SLOW_DEADLINE_S = 10.0  # for what waits on the guest: libvirt gives an unplug 5 s
_AGENT = " agent"
# Memory given to a guest leaves the host's free figure only when the guest touches it.
_PROMISE_S = 60.0
_FORGET_S = 3600.0


@dataclass
class _Memo:
    """What is remembered of one guest between calls. Nothing here is needed after a crash."""

    move: Move | None = None
    scaling: Scaling = field(default_factory=Scaling)
    promised_bytes: float = 0.0
    promised_s: float = -math.inf
    used_s: float = 0.0


class LibvirtExecutor(Executor):
    def __init__(self, config: LibvirtConfig, proc: Path = Path("/proc")) -> None:
        self._config, self._proc = config, proc
        self._link = Link(config.url)
        self.endpoint = self._link.url
        self._cgroup_v2 = Path("/sys/fs/cgroup/cgroup.controllers").exists()
        self._memos: dict[str, _Memo] = {}

    def read(self, id: str, expected: Settings) -> Settings:
        description, settings = self._call(id, _read_quick)
        if description.memory_refusal is None:
            memo = self._memo(id)
            # A restore's move outlasts its journal entry, and its halfway size is not the owner's.
            if memo.move and memo.move.arrived and SIZE not in expected:
                memo.move = None
            move = memo.move
            expected_bytes = move.target_bytes if move else expected.get(SIZE)
            settings[PERIOD] = description.stats_period_s
            settings[SIZE] = self._call(
                id,
                lambda domain: balloon.target_in_force(domain, description, expected_bytes, move),
                _SLOW_DEADLINE_S,
            )
            if move and settings[SIZE] != move.target_bytes:
                memo.move = None  # the owner has set another size since
        else:
            settings[SIZE] = description.memory_bytes
            if PERIOD in expected:  # a device that pins memory was attached meanwhile
                settings |= {
                    PERIOD: description.stats_period_s,
                    SIZE: expected.get(SIZE, settings[SIZE]),
                }
        if self._config.scale_vcpus or OFFLINE in expected:
            settings |= self._read_offline(id, description, expected)
        return settings

    def _read_offline(self, id: str, description: Description, expected: Settings) -> Settings:
        if description.agent and not self._memo(id).scaling.agent_failed:
            with contextlib.suppress(EngineError), self._using_agent(id):
                return {OFFLINE: self._call(id, count_offline, lane=_AGENT)}
        return {OFFLINE: expected[OFFLINE]} if OFFLINE in expected else {}

    def limits(self, settings: Settings) -> Limits:
        return Limits(
            cpu.cores(settings, settings[PLUGGED]),
            settings[SIZE],
            settings[SIZE],
            weight=cpu.relative_weight(settings, self._cgroup_v2),
            cpu_count=cpu.pinned_count(settings),
            others=disks.ceilings(settings),
        )

    def follow(self, instance: Instance, target: Target, sample: Sample | None, view: View) -> None:
        if self._config.scale_vcpus and CPU in target.share:
            self._memo(instance.id).scaling.follow(target.share[CPU], view.now)

    def plan(
        self, instance: Instance, target: Target, original: Settings, now: Settings
    ) -> Settings:
        description: Description = instance.details
        wanted = disks.plan(target, original, now)
        if description.memory_refusal is None and PERIOD in now:
            wanted[PERIOD] = STATS_PERIOD_S
            if MEMORY in target.ceiling:
                size_bytes = min(target.ceiling[MEMORY], description.max_memory_bytes)
                if size_bytes != now[SIZE]:
                    size_bytes = max(size_bytes, instance.minimums[MEMORY])
                    rounded_bytes = math.ceil(size_bytes / MIB) * MIB
                    wanted[SIZE] = min(rounded_bytes, description.max_memory_bytes)
        if CPU in target.ceiling:
            wanted |= cpu.plan(target, original, now, self._cgroup_v2)
            if self._config.scale_vcpus:
                scaling = self._memos.get(instance.id, _Memo()).scaling
                wanted |= scaling.plan(description, target.share[CPU], self._config.vcpu_hold, now)
        return {knob: value for knob, value in wanted.items() if value != now[knob]}

    def write(self, id: str, changes: Settings) -> None:
        memo = self._memo(id)

        def write_quick(domain: Domain) -> None:
            if is_migrating(domain):
                raise DeferredError(f"it is {MIGRATING}; try again afterwards")
            try:
                cpu.write(domain, changes)
                disks.write(domain, changes)
            finally:  # a refused quota must not keep memory from a guest that needs it
                if SIZE in changes:
                    last_bytes = memo.move.target_bytes if memo.move else None
                    description = describe(domain.XMLDesc())
                    memo.move = balloon.start_move(domain, description, changes[SIZE], last_bytes)
                if PERIOD in changes:
                    domain.setMemoryStatsPeriod(changes[PERIOD], LIVE)

        self._call(id, write_quick)
        if PLUGGED in changes or OFFLINE in changes:
            memo.scaling.spare_since_s = None
            self._write_vcpus(id, changes, memo.scaling)

    def _write_vcpus(self, id: str, changes: Settings, scaling: Scaling) -> None:
        description, hold = self._call(id, _describe_with_hold)
        if hold:
            raise EngineError(f"it is {hold}, and its vCPUs can change only while it runs")
        offline = changes.get(OFFLINE)
        if PLUGGED in changes:
            count = changes[PLUGGED]
            if offline is None and count > description.vcpus:
                # Not every guest brings a new vCPU online by itself.
                offline = self._read_offline(id, description, {}).get(OFFLINE)
            try:
                self._call(id, lambda domain: domain.setVcpusFlags(count, LIVE), _SLOW_DEADLINE_S)
            except EngineError as error:
                # The guest and libvirt may now disagree on the count, so it is left as it is.
                scaling.plug_failed = True
                raise EngineError(f"its vCPU count stays as it is from now on: {error}") from None
        if offline is not None:
            with self._using_agent(id):
                self._call(id, lambda domain: set_offline(domain, offline), lane=_AGENT)

    @contextlib.contextmanager
    def _using_agent(self, id: str) -> Iterator[None]:
        """The agent is the guest's own program: one that fails is left alone for a while."""
        try:
            yield
        except EngineError:
            self._memo(id).scaling.agent_failed_s = time.monotonic()
            raise

    def way_back(self, id: str, original: Settings, now: Settings) -> tuple[Settings, list[str]]:
        description, _ = self._call(id, _describe_with_hold)
        wanted = {knob: value for knob, value in original.items() if knob not in (PLUGGED, OFFLINE)}
        vcpus, lines = self._memo(id).scaling.way_back(description, original, now)
        if (owner_bytes := (now | original)[SIZE]) != now[SIZE]:
            report = self._call(id, lambda domain: balloon.report_of(domain, description))
            wanted[SIZE], why = self._size_back(id, report, now[SIZE], owner_bytes)
            if wanted[SIZE] != owner_bytes:
                wanted.pop(PERIOD, None)  # a later restore needs the guest's figures
                lines.append(
                    f"memory stays at {show('memory', wanted[SIZE])} instead of"
                    f" {show('memory', owner_bytes)}, since {why}"
                )
        wanted |= vcpus
        return {k: value for k, value in wanted.items() if k in now and value != now[k]}, lines

    def owners_value(self, knob: str, original: Any, ours: Sequence[Any], now: Any) -> Any:
        return owners_caps(original, ours, now) if knob.startswith(disks.PREFIX) else now

    def _size_back(
        self, id: str, report: Report, now_bytes: int, owner_bytes: int
    ) -> tuple[int, str]:
        memo, now_s = self._memo(id), time.monotonic()
        if now_s - memo.promised_s > _PROMISE_S:
            memo.promised_bytes = 0.0
        recent = [one for one in list(self._memos.values()) if now_s - one.promised_s <= _PROMISE_S]
        free_bytes = host.memory_bytes(self._proc)[1] - self._config.host_reserve
        free_bytes -= sum(one.promised_bytes for one in recent)
        size_bytes, why = balloon.way_back(report, now_bytes, owner_bytes, free_bytes)
        if (growth_bytes := size_bytes - max(now_bytes, report.size_bytes)) > 0:
            memo.promised_bytes, memo.promised_s = memo.promised_bytes + growth_bytes, now_s
        return size_bytes, why

    def close(self) -> None:
        self._link.close()

    def carry(self, entry: Entry) -> None:
        copy = deepcopy(entry)  # a call that is overdue goes on while the entry changes
        self._call(entry.id, lambda domain: record.write(domain, copy, self._cgroup_v2))

    def carried(self, blank: Entry) -> Entry | None:
        if not (knobs := self._recorded(blank.id, blank.name)):
            return None
        original = {name: knob.owner for name, knob in knobs.items()}
        return replace(blank, original=original, ours={n: knob.evrm for n, knob in knobs.items()})

    def carriers(self) -> Mapping[str, str]:
        names = self._link.call(
            lambda connection: {id: one.name() for id, one in running(connection).items()},
            _DEADLINE_S,
        )
        found = {}
        for id, name in names.items():
            with contextlib.suppress(GoneError):
                if self._recorded(id, name):
                    found[id] = name
        return found

    def _recorded(self, id: str, name: str) -> dict[str, record.Knob]:
        try:
            return self._call(id, lambda domain: record.read(domain, self._cgroup_v2))
        except record.UnusableError as error:
            log.warning(
                "the owner's values in its metadata are ignored",
                extra={"instance": name, "reason": str(error)},
            )
            return {}

    def _call(
        self, id: str, work: Callable[[Domain], T], deadline_s: float = _DEADLINE_S, lane: str = ""
    ) -> T:
        try:
            return self._link.guest(id, work, deadline_s, lane)
        except GoneError:
            self._memos.pop(id, None)
            raise

    def _memo(self, id: str) -> _Memo:
        now_s = time.monotonic()
        if id not in self._memos:
            for other, memo in list(self._memos.items()):
                # A failed unplug is remembered, since a hot-add after it is not safe.
                if now_s - memo.used_s > _FORGET_S and not memo.scaling.plug_failed:
                    self._memos.pop(other, None)
        memo = self._memos.setdefault(id, _Memo(used_s=now_s))
        memo.used_s = now_s
        return memo


def _read_quick(domain: Domain) -> tuple[Description, Settings]:
    description = describe(domain.XMLDesc())
    knobs = cpu.read(domain, description.iothreads) | disks.read(description)
    return description, {PLUGGED: description.vcpus, **knobs}


def _describe_with_hold(domain: Domain) -> tuple[Description, str | None]:
    return describe(domain.XMLDesc()), hold_for_state(domain.state()[0])
