"""Finding each member's rivals for the CPUs, and from them its weight and its need of a quota."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from evrm.calculator import weights
from evrm.calculator.decision import LEAST_CORES
from evrm.calculator.standing import BUSY
from evrm.calculator.state import Mask
from evrm.config.schema import Config, PoolConfig
from evrm.daemon.ledger import View
from evrm.daemon.member import Member
from evrm.monitor import host
from evrm.monitor.cgroup import CgroupPaths
from evrm.monitor.siblings import Sibling, Siblings
from evrm.resources import CLASSES, CPU, STANDARD

# What a group is taken to win by its own weight when other groups fill the CPUs.
_LEAST_GROUP_CORES = 0.25


@dataclass
class _Group:
    """Members whose weights the kernel compares, and the unmanaged cgroups beside them."""

    members: list[Member] = field(default_factory=list)
    names: set[str] = field(default_factory=set)  # of the members' cgroups
    reader: Siblings | None = None
    siblings: list[Sibling] = field(default_factory=list)
    rivals: weights.Rivals | None = None
    busy_siblings: list[bool] = field(default_factory=list)

    @property
    def host_cpus(self) -> int:
        """As the engine counts them, since its host may be another."""
        return round(self.members[0].instance.maximums.get(CPU, host.cpu_count()))

    def busy(self, now_s: float) -> Mask:
        return np.array([each.standing.busy(now_s) for each in self.members] + self.busy_siblings)


class Weighing:
    def __init__(self) -> None:
        self._groups: dict[str, _Group] = {}
        self._idle = (time.monotonic(), host.idle_cpu_s())
        self._idle_cores: dict[int, float] = {}  # by CPU

    def read(self, members: Sequence[Member]) -> None:
        """Take the figures of whatever the members compete with, at the same moment as theirs."""
        (before_s, idle_before_s), self._idle = self._idle, (time.monotonic(), host.idle_cpu_s())
        elapsed_s = max(self._idle[0] - before_s, 0.01)
        self._idle_cores = {
            cpu: (idle_s - idle_before_s.get(cpu, idle_s)) / elapsed_s
            for cpu, idle_s in self._idle[1].items()
        }
        earlier, self._groups = self._groups, {}
        for member in members:
            if not member.backend.monitor.weights:
                continue
            if sample := member.meter.last:
                member.standing.observe(sample.time_s, sample.cpu_s)
            cgroup = member.backend.monitor.cgroup(member.instance)
            folder = cgroup.scope.folder("cpu") if cgroup else None
            parent, _, name = str(folder or f"{member.backend.name}/").rpartition("/")
            if parent not in self._groups:
                reader = earlier[parent].reader if parent in earlier else None
                if cgroup and folder and not reader:
                    above = {tree: path.parent for tree, path in cgroup.scope.folders.items()}
                    reader = Siblings(CgroupPaths(above))
                self._groups[parent] = _Group(reader=reader)
            self._groups[parent].members.append(member)
            self._groups[parent].names.add(name)
        for group in self._groups.values():
            group.siblings = group.reader.read(group.names) if group.reader else []

    def judge(
        self, ready: Sequence[Member], pool_cores: float, config: Config, now_s: float
    ) -> None:
        """Set `weight` and `needs_quota` of the members that are ready."""
        seated = set(ready)
        by_default = _nothing_chosen(ready, config)
        for member in ready:
            # A pod's weight is its request, so by default the owners' requests divide the CPUs.
            member.needs_quota = not (by_default and member.backend.monitor.requests)
        for group in self._groups.values():
            group.members = [member for member in group.members if member in seated]
            if not group.members:
                continue
            whole_host = _has_the_whole_host(config.pool, group.host_cpus)
            unused_cores = math.inf if whole_host else pool_cores - sum(map(_used_cores, ready))
            lowest_rank = _lowest_rank_served_by_weight(seated - set(group.members))
            for member in group.members:
                member.needs_quota = not (
                    whole_host and config.refinement.lend_spare and member.rank <= lowest_rank
                )
            self._judge(group, max(min(self._spare_cores(group), unused_cores), 0), now_s)
        self.reweigh(now_s)

    def _spare_cores(self, group: _Group) -> float:
        """What the group could have used beyond what it did."""
        if group.members[0].backend.monitor.pool(frozenset()) is not None:
            return 0.0  # this machine's figures say nothing of a remote engine's host
        if group.reader is None:
            return sum(self._idle_cores.values())
        cpus = group.reader.cpus() or self._idle_cores
        idle_cores = sum(self._idle_cores.get(cpu, 0) for cpu in cpus)
        used_cores = sum(map(_used_cores, group.members))
        used_cores += sum(sibling.used_cores for sibling in group.siblings)
        most_cores = min(_view(member).limits.parent_cpu_cores for member in group.members)
        return min(max(idle_cores, _LEAST_GROUP_CORES - used_cores), most_cores - used_cores)

    def _judge(self, group: _Group, spare_cores: float, now_s: float) -> None:
        rows = [_row(member) for member in group.members]
        rows += [(0, s.weight, STANDARD, s.used_cores, math.inf, 0) for s in group.siblings]
        managed, weight, rank, used_cores, cpu_count, minimum_cores = np.array(rows, float).T
        rivals = group.rivals = weights.Rivals(
            managed=managed > 0,
            owner_weight=weight,
            rank=rank.astype(int),
            used_cores=used_cores,
            cpu_count=cpu_count,
            minimum_cores=minimum_cores,
            least_cores=LEAST_CORES * managed,
            spare_cores=spare_cores,
        )
        fair_cores = weights.fair_parts(rivals)
        for member, cores in zip(group.members, fair_cores.tolist(), strict=False):
            if member.meter.usage[CPU] >= 0:
                member.standing.judge(member.meter.usage[CPU], cores, now_s)
            if member.on_hold:  # a favour must not be frozen in
                member.standing.favoured = False
        busy = rivals.used_cores > BUSY * fair_cores
        group.busy_siblings = busy[len(group.members) :].tolist()
        light = [member.standing.favoured for member in group.members]
        favoured = rivals.managed & np.pad(light, (0, len(group.siblings)))
        favours = weights.affordable_favours(rivals, group.busy(now_s), favoured)
        for member, favour in zip(group.members, favours.tolist(), strict=False):
            member.standing.affordable.append(favour)

    def reweigh(self, now_s: float) -> None:
        """Set the weights from the members' standing, which the guard changes between ticks."""
        for group in self._groups.values():
            if group.rivals is None:
                continue
            favours = [member.standing.favour for member in group.members]
            favours += [1.0] * len(group.siblings)
            busy = group.busy(now_s)
            factors = weights.factors(group.rivals, busy, np.array(favours), group.host_cpus)
            for member, factor in zip(group.members, factors.tolist(), strict=False):
                member.reweigh(factor)


def _has_the_whole_host(pool: PoolConfig, host_cpus: int) -> bool:
    """The default reserve only sizes shares: the host's own work wins its CPU by weight."""
    if pool.cpu:
        return pool.cpu >= host_cpus
    return pool.cpu_reserve <= PoolConfig().cpu_reserve


def _nothing_chosen(members: Sequence[Member], config: Config) -> bool:
    """Whether no class, minimum or smaller pool asks for other parts than the owners' own."""
    alike = all(m.rank == STANDARD and not m.terms.resources[CPU].minimum for m in members)
    whole_host = _has_the_whole_host(config.pool, host.cpu_count())
    return alike and whole_host and config.refinement.lend_spare


def _lowest_rank_served_by_weight(outsiders: set[Member]) -> int:
    """A weight makes no room for a higher class, or a minimum, in another group."""
    if any(member.terms.resources[CPU].minimum for member in outsiders):
        return -1
    return min((member.rank for member in outsiders), default=len(CLASSES))


def _used_cores(member: Member) -> float:
    cores = member.meter.usage[CPU]
    return cores if cores > 0 else 0.0


def _view(member: Member) -> View:
    view = member.ledger.view or member.decided_on
    assert view is not None
    return view


def _row(member: Member) -> tuple[float, ...]:
    owner, used_cores = _view(member).owner_limits, _used_cores(member)
    cpu_count = min(owner.cpu_count, len(member.cpus) if member.cpus else math.inf)
    if CPU in member.instance.refusals or not member.terms.resources[CPU].enable:
        return 0, owner.weight, STANDARD, used_cores, cpu_count, 0
    minimum_cores = member.terms.resources[CPU].minimum
    return 1, owner.weight, member.rank, used_cores, cpu_count, minimum_cores
