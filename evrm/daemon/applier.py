"""From a decision to engine calls."""

import logging
import os
import time
import zlib
from collections.abc import Sequence
from functools import partial

import numpy as np

from evrm.backend import Target
from evrm.calculator.decision import Decision
from evrm.calculator.state import HostState
from evrm.config.schema import Config
from evrm.daemon.ledger import View
from evrm.daemon.member import Member
from evrm.daemon.network import Network, Wish
from evrm.daemon.snapshot import Change
from evrm.daemon.writer import Job, Kind, Writer
from evrm.executor.scheduler import COARSE
from evrm.resources import BEST_EFFORT, CPU, LATENCY, MEMORY, MIB, NET_IN, NET_OUT, RESOURCES
from evrm.units import show

log = logging.getLogger(__name__)

_RECLAIM_FROM = 0.95  # of the pool
_RECLAIM_STEP_BYTES = 64 * MIB


def record(
    members: Sequence[Member],
    state: HostState,
    decision: Decision,
    deciders: Sequence[str],
    dry_run: bool,
) -> list[Change]:
    """Give the members their new shares and ceilings, each with its reason."""
    changes, now_unix_s = [], time.time()
    moved = (decision.share != state.share) | (decision.ceiling != state.ceiling)
    for resource, index in np.argwhere(moved[0]).tolist():
        member, at, name = members[index], (0, resource, index), RESOURCES[resource]
        change = Change(
            now_unix_s,
            member.instance.name,
            name,
            deciders[index],
            float(state.usage[at]),
            float(state.pressure[at]),
            float(decision.proposed[at]),
            (member.share[resource], float(decision.share[at])),
            (member.ceiling[resource], float(decision.ceiling[at])),
            decision.share_steps(at),
            decision.ceiling_steps(at, member.ceiling[resource]),
        )
        member.share[resource], member.ceiling[resource] = change.share[1], change.ceiling[1]
        member.reasons[resource] = change.reason
        if resource == MEMORY and member.instance.balloon:
            member.raises.note(*change.ceiling)
        changes.append(change)
        # Shares move often and softly; a ceiling is what an operator will be asked about.
        level = logging.INFO if change.ceiling[0] != change.ceiling[1] else logging.DEBUG
        if log.isEnabledFor(level):
            fields = {
                "instance": change.instance,
                "resource": name,
                "share": "->".join(show(name, value) for value in change.share),
                "ceiling": "->".join(show(name, value) for value in change.ceiling),
                "reason": member.reasons[resource],
            }
            log.log(level, "would change" if dry_run else "change", extra=fields)
    return changes


def write(
    members: Sequence[Member], state: HostState, writer: Writer, rescue: bool = False
) -> None:
    """Queue a write for every member whose settings differ from what it should have."""
    jobs, now_s = [], time.monotonic()
    confined = _confined(members, float(state.pool[0, CPU, 0]))
    known = (state.managed & ~np.isnan(state.usage))[0].T.tolist()
    for member, resources in zip(members, known, strict=True):
        view = member.ledger.view
        if view is None or member.decided_on is None:
            continue
        if member.on_hold:
            jobs += _end_of_favour(member, view, writer, now_s)
            continue
        # With no fresh figures a resource's last target stands, and a first one waits.
        before = member.target.share if member.target else {}
        chosen = [
            r
            for r, fresh in enumerate(resources)
            if fresh or (r in before and r not in member.left_alone)
        ]
        target = member.target = Target(
            {r: member.share[r] for r in chosen},
            {r: member.ceiling[r] for r in chosen},
            member.rank,
            member.weight,
            confined.get(member, member.cpus),
            member.needs_quota,
        )
        if not _differs(member, target):
            writer.cancel(member.key)  # a write that still waits is out of date
            member.backoff.succeeded()
            member.ledger.withdraw(target)
        elif member.backoff.ready(now_s) or (
            rescue and _kind(member, rescue) is Kind.MEMORY_GROWTH
        ):
            apply = partial(member.ledger.apply, member.instance, target, member.decided_on)
            jobs.append(Job(member.key, _kind(member, rescue), partial(member.attempt, apply)))
        else:
            jobs += _end_of_favour(member, view, writer, now_s)
    writer.submit(jobs)


def _end_of_favour(member: Member, view: View, writer: Writer, now_s: float) -> list[Job]:
    """A raised weight comes down even while all else waits: it was given for being light."""
    in_force = view.limits.weight / view.owner_limits.weight
    weight, last = max(member.weight, 1.0), member.target
    unreachable = member.instance.on_hold or member.backend.monitor.fault
    waiting = writer.busy(member.key) or not member.read_backoff.ready(now_s)
    if last is None or weight * COARSE > in_force or unreachable or waiting:
        return []
    cores = view.limits.cpu_cores
    target = Target({CPU: member.share[CPU]}, {CPU: cores}, last.rank, weight, last.cpus)
    apply = partial(member.ledger.apply, member.instance, target, view)
    return [Job(member.key, Kind.SHRINK, partial(member.attempt, apply, reading=True))]


def _confined(members: Sequence[Member], pool_cores: float) -> dict[Member, tuple[int, ...]]:
    """CPUs for best-effort work that no weight holds back, since another backend runs its betters.

    Under a quota alone it would run on every CPU at once, at the start of each period.
    """
    urgent = {m.backend.name for m in members if m.rank <= LATENCY}
    if not urgent:
        return {}
    taken_cores = sum(
        min(m.share[CPU], m.meter.usage[CPU]) for m in members if m.rank < BEST_EFFORT
    )
    count = max(round(pool_cores - taken_cores), 1)
    return {
        m: (m.cpus or tuple(sorted(os.sched_getaffinity(0))))[:count]
        for m in members
        if m.rank == BEST_EFFORT and urgent - {m.backend.name} and m.backend.monitor.pinning
    }


def _differs(member: Member, target: Target) -> bool:
    view = member.ledger.view
    try:
        return bool(
            view and member.backend.executor.plan(member.instance, target, view.original, view.now)
        )
    except Exception:
        return True  # the job plans again, and keeps the failure to this instance


def _kind(member: Member, rescue: bool) -> Kind:
    assert member.decided_on is not None
    limits = (member.ledger.view or member.decided_on).limits
    if member.ceiling[MEMORY] > limits.memory_bytes:
        return Kind.MEMORY_GROWTH
    lighter = member.weight * member.decided_on.owner_limits.weight * COARSE < limits.weight
    if member.ceiling[CPU] < limits.cpu_cores or lighter:
        return Kind.RESCUE_SHRINK if rescue else Kind.SHRINK
    return Kind.RESCUE_GROWTH if rescue else Kind.GROWTH


def audit(members: Sequence[Member], writer: Writer, config: Config) -> None:
    """Read the settings of newcomers, of those that somebody changed, and of the rest in turn.

    Events announce most changes; the turns find those made behind the engine's back.
    """
    jobs, now_s = [], time.monotonic()
    for member in members:
        due = now_s >= member.audit_due_s or member.ledger.view is None
        if (
            (due or member.read_backoff.fault)
            and member.read_backoff.ready(now_s)
            and not writer.busy(member.key)
        ):
            spread = 0.5 + zlib.crc32(member.key.encode()) / 2**32
            member.audit_due_s = now_s + config.audit_interval * spread
            read = member.ledger.refresh if config.dry_run else member.ledger.audit
            jobs.append(Job(member.key, Kind.READ, partial(member.attempt, read, reading=True)))
    writer.submit(jobs)


def reclaim(members: Sequence[Member], pool_bytes: float, writer: Writer) -> None:
    """When the pool is nearly all occupied, take cache beyond a share, lowest class first."""
    residents = [(m, m.meter.last.resident_bytes) for m in members if m.meter.last]
    excess_bytes = sum(size for _, size in residents if size > 0) - _RECLAIM_FROM * pool_bytes
    if excess_bytes <= 0:
        return
    jobs = []
    for member, size in sorted(residents, key=lambda pair: -pair[0].rank):
        amount = min(size - member.share[MEMORY], _RECLAIM_STEP_BYTES, excess_bytes)
        calm = member.meter.usage[MEMORY] >= 0 and not member.meter.pressure[MEMORY]
        held = member.on_hold or MEMORY in member.left_alone or writer.busy(member.key)
        if amount >= MIB and calm and not held:
            excess_bytes -= amount
            call = partial(member.backend.executor.reclaim, member.instance.id, int(amount))
            jobs.append(Job(member.key, Kind.READ, partial(member.attempt, call, reading=True)))
    writer.submit(jobs)


def shape(members: Sequence[Member], pool_bytes_s: float, network: Network) -> None:
    wishes = {}
    for member in members:
        directions = [r for r in (NET_IN, NET_OUT) if member.terms.resources[r].enable]
        if member.ports and directions and NET_IN not in member.instance.refusals:
            rates_in, rates_out = (
                (member.share[r], min(member.ceiling[r], pool_bytes_s)) for r in (NET_IN, NET_OUT)
            )
            waiting = member.on_hold or member.key in network.refusals
            rates = None if waiting else (rates_in, rates_out)
            wishes[member.key] = Wish(member.ports, member.rank, rates)
    network.submit(pool_bytes_s, wishes)
