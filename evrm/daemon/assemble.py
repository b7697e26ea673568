"""From members to the calculator's arrays."""

import math
from collections.abc import Sequence

import numpy as np

from evrm.calculator.guard import NEARLY
from evrm.calculator.pinning import Core, PinRequest, place
from evrm.calculator.state import COMPRESSIBLE, KERNEL_LENDS, HostState, total
from evrm.config.schema import Config
from evrm.daemon.member import Member
from evrm.daemon.network import Network
from evrm.monitor import host
from evrm.resources import (
    CPU,
    EXCLUSIVE,
    LATENCY,
    MEMORY,
    NET_IN,
    NET_OUT,
    RESERVED,
    RESOURCES,
)

_ALL = range(len(RESOURCES))
_DEFAULT_MEMORY_MAX = 2  # times the owner's limit, so that a leak stays contained
_NO_STALL = 0.05
_SQUEEZED = 0.5  # the pressure of an instance that uses all that it can get


def pin(members: Sequence[Member], cores: Sequence[Core]) -> None:
    """Set each member's rank and CPUs. One that cannot be pinned is served as `latency`."""
    asking = [m for m in members if m.terms.rank <= RESERVED]
    placement = place(
        [
            PinRequest(m, m.terms.rank, max(math.ceil(m.terms.resources[CPU].minimum), 1))
            for m in asking
            if m.backend.monitor.pinning
        ],
        cores,
    )
    for member in members:
        member.rank, member.pin_refusal = member.terms.rank, None
        if member.rank <= RESERVED and member not in placement.pinned:
            why = placement.refused.get(member, f"{member.backend.name} cannot pin")
            member.rank, member.pin_refusal = LATENCY, f"not pinned, and served as latency: {why}"
        member.cpus = placement.cpus(member, member.rank)


def assemble(
    members: Sequence[Member],
    pool: Sequence[float],
    config: Config,
    network: Network | None,
    now_unix_s: float,
) -> HostState:
    """The state of one host. Also settles each member's `left_alone`, and its first share."""
    rows, singles = [], []
    for member in members:
        member.left_alone = _left_alone(member, pool, network)
        _settle(member, pool, len(members))
        rows.append(_row(member, network))
        view, instance, sample = member.ledger.view, member.instance, member.meter.last
        assert member.decided_on is not None
        limits = (view or member.decided_on).limits
        held_bytes = limits.memory_bytes
        if instance.balloon and sample:
            held_bytes = member.raises.held_bytes(sample.resident_bytes, held_bytes, sample.time_s)
        if config.dry_run or not math.isfinite(held_bytes):
            held_bytes = member.ceiling[MEMORY]
        hard = instance.balloon or config.refinement.hard_shrink
        singles.append(
            (
                member.rank,
                0 <= now_unix_s - instance.started_at_s < member.terms.startup_s,
                hard and math.isfinite(member.ceiling[MEMORY]),
                held_bytes if math.isfinite(held_bytes) else 0.0,
                member.meter.growth_bytes_s,
            )
        )
    columns = np.array(rows, float).reshape(len(members), 9, len(RESOURCES))
    managed, usage, pressure, share, ceiling, owner, minimum, maximum, grow_only = (
        np.ascontiguousarray(columns.transpose(1, 2, 0))[:, None]
    )
    rank, starting, hard_memory, held, growth = (
        np.array(singles, float).reshape(-1, 5).T[:, None, None]
    )
    state = HostState(
        pool=np.array(pool, float)[None, :, None],
        managed=managed > 0,
        usage=usage,
        pressure=pressure,
        share=share,
        ceiling=ceiling,
        owner_limit=owner,
        minimum=minimum,
        maximum=maximum,
        grow_only=grow_only > 0,
        rank=rank.astype(int),
        starting=starting > 0,
        hard_memory=hard_memory > 0,
        held_bytes=held,
        growth_bytes_s=growth,
    )
    state.open_cores = np.array([[[_open_cores(member) for member in members]]], float)
    _add_unthrottled_pressure(state, [member.meter.cpu_stall < _NO_STALL for member in members])
    return state


def _open_cores(member: Member) -> float:
    """Its CPU ceiling where weights do the dividing: its bound, or else as good as none."""
    assert member.decided_on is not None
    if member.needs_quota:
        return math.nan
    bound, owners = member.terms.resources[CPU].maximum, member.decided_on.owner_limits.cpu_cores
    if bound is None and owners == math.inf:
        return math.inf
    # Docker cannot take away a quota that was set with --cpus. An owner lifts one to the CPU
    # count, so ours stays just under it, or we would take theirs for our own.
    cpu_count = member.instance.maximums.get(CPU, host.cpu_count())
    reachable = min(cpu_count, member.decided_on.limits.parent_cpu_cores)
    lifted = min(owners, cpu_count) if owners >= reachable else reachable - 0.001
    return min(bound or math.inf, lifted)


def _add_unthrottled_pressure(state: HostState, never_waited: Sequence[bool]) -> None:
    """Weights and HTB hold an instance back without any throttling to count."""
    full = total(np.fmax(state.usage, 0) * state.managed) >= NEARLY * state.pool
    # A waking instance has the CPU weight of an equal part, but only its share of bandwidth.
    sizeable = KERNEL_LENDS | (state.usage >= 0.1 * state.pool / state.headcount)
    at_share = full & sizeable & (state.usage >= NEARLY * state.share)
    at_share[0, CPU] &= ~np.array(never_waited, bool)
    at_ceiling = KERNEL_LENDS & (state.usage >= NEARLY * state.ceiling)
    squeezed = COMPRESSIBLE & state.managed & (at_share | at_ceiling)
    state.pressure = np.maximum(state.pressure, _SQUEEZED * squeezed)


def _left_alone(member: Member, pool: Sequence[float], network: Network | None) -> dict[int, str]:
    instance = member.instance
    reasons = {
        r: "switched off for this instance" for r in _ALL if not member.terms.resources[r].enable
    }
    for resource in (NET_IN, NET_OUT):
        if not pool[resource]:
            reasons[resource] = "observed only: the pool has no size for it"
        elif not (member.backend.shapes_network or member.ports):
            reasons[resource] = "observed only: it has no device of its own"
        elif network and member.key in network.refusals:
            reasons[resource] = network.refusals[member.key]
    return reasons | {r: why for r, why in instance.refusals.items() if pool[r] or r <= MEMORY}


def _settle(member: Member, pool: Sequence[float], headcount: int) -> None:
    """Start from the limits in force: for a newcomer, and after its owner has changed them."""
    view, before = member.ledger.view or member.decided_on, member.decided_on
    assert view is not None
    sample = member.meter.last
    in_force = [view.limits.cpu_cores, view.limits.memory_bytes, math.inf, math.inf]
    balloon_bytes = sample.resident_bytes if member.instance.balloon and sample else math.nan
    renewed = before is None or before.owner_changes != view.owner_changes or member.restarted
    if member.restarted and member.ledger.view:
        member.restarted, member.target = False, None
    for resource in _ALL:
        if renewed or resource in member.left_alone:
            member.ceiling[resource] = in_force[resource]
        if resource in member.left_alone or math.isnan(member.share[resource]):
            member.share[resource] = _first_share(member, resource, pool, headcount)
    if member.instance.balloon and balloon_bytes > 0 and (renewed or MEMORY in member.left_alone):
        member.share[MEMORY] = min(member.ceiling[MEMORY], balloon_bytes)
        if MEMORY in member.left_alone:
            member.share[MEMORY] = member.ceiling[MEMORY] = balloon_bytes
    member.decided_on = view


def _first_share(member: Member, resource: int, pool: Sequence[float], headcount: int) -> float:
    """Also what a resource that is left alone is charged to the pool."""
    usage = member.meter.usage[resource]
    if resource in member.left_alone:
        in_use = usage if resource == MEMORY and usage > 0 else 0.0
        return member.instance.minimums.get(resource, in_use)
    if resource == MEMORY and usage >= 0 and not member.instance.balloon:
        return min(1.25 * usage, member.ceiling[MEMORY])
    return min(member.ceiling[resource], pool[resource] / headcount)


def _row(member: Member, network: Network | None) -> tuple[Sequence[float], ...]:
    instance, terms = member.instance, member.terms.resources
    assert member.decided_on is not None
    owner = member.decided_on.owner_limits
    maximum = [term.maximum or math.inf for term in terms]
    if not instance.balloon and terms[MEMORY].maximum is None:
        maximum[MEMORY] = _DEFAULT_MEMORY_MAX * owner.memory_bytes
    minimum = [term.minimum for term in terms]
    for resource, most in instance.maximums.items():
        maximum[resource] = min(maximum[resource], most)
    for resource, least in instance.minimums.items():
        minimum[resource] = max(minimum[resource], least)
    if member.cpus:
        maximum[CPU] = min(maximum[CPU], len(member.cpus))
        if member.rank == EXCLUSIVE:
            minimum[CPU] = maximum[CPU]

    usage = member.meter.usage
    if network and (shaped := network.meters.get(member.key)):
        usage = usage[:NET_IN] + shaped.usage[NET_IN:]
    return (
        [not member.on_hold and resource not in member.left_alone for resource in _ALL],
        usage,
        member.meter.pressure,
        member.share,
        member.ceiling,
        (owner.cpu_cores, owner.memory_bytes, math.inf, math.inf),
        minimum,
        maximum,
        [term.grow_only for term in terms],
    )
