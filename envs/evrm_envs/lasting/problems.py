"""For each lasting decision: the hosts that it is learned on, and what it is paid for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from evrm.calculator.policy.lasting.decisions import with_asks
from evrm.calculator.policy.offload import Pace, harms
from evrm.calculator.policy.protocol import Policy, proposal
from evrm.core.resources import CPU, MEMORY
from evrm.core.state import CPU_ROW, MEMORY_ROW, Array, Mask
from evrm_envs.disk import OPERATIONS_ROW
from evrm_envs.generate import by_host, generate, lifetimes, log_uniform, phases, wander
from evrm_envs.host import Control, Hosts, Outcome
from evrm_envs.services import with_services
from evrm_envs.workload import Workload

_SERVICE, _JOB = np.s_[..., :1], np.s_[..., 1:]
_BURN_COST = 0.01  # slow requests count a little even while the window holds
_WRITE_COST = 0.002
_HOLD_TICKS = 60  # between two writes of an ask
_SAVING_TICKS = 100  # the horizon of the recipe's discount
_STALL_COST = 0.5  # at the balanced price, a slowdown of 1% is worth a tenth of the memory
_MOVING_COST = 2.0  # compressing takes CPU; in ticks of saving


@dataclass(frozen=True)
class Score:
    """One step of every instance, [hosts, 1, instances]."""

    harm: Array  # missed targets, stalls or unserved work
    spent: Array  # what is reserved or withheld to avoid that
    reward: Array
    counted: Mask
    # The same return, paid at other times so that it is easier to learn from. For training alone.
    shaped: Array | None = None


@dataclass(frozen=True)
class Problem:
    workload: Callable[[Generator, int, int], Workload]  # from hosts and ticks
    control: Control
    room: tuple[float, float]  # the range of pools, over mean demand
    play: Callable[[Hosts, Policy, Array], Score]  # one step, at these prices
    hindsight: Callable[[Hosts], Sequence[Array]]  # what only a critic may know
    harm: str
    spent: str
    rules: Mapping[str, Mapping[str, Sequence[float]]]  # each with the values to try
    ticks_a_step: int = 1
    in_logs: bool = False  # `spent` is a logarithm, so its mean is a geometric one


def _served(rng: Generator, hosts: int, instances: int, ticks: int) -> Workload:
    """Each host's first instance has a load that drifts, jitters, and steps up and down."""
    workload = generate(rng, hosts, instances, ticks, kinds=["batch"], guests=0, churn=0)
    load = wander(rng, ticks, rng.uniform(0, 0.3, hosts), log_uniform(rng, 10, 300, hosts))
    load *= wander(rng, ticks, log_uniform(rng, 0.005, 0.2, hosts), log_uniform(rng, 1, 4, hosts))
    on, off = log_uniform(rng, 3, 60, hosts), log_uniform(rng, 30, 600, hosts)
    load *= 1 + phases(rng, ticks, on, off, np.full(hosts, 0.6))[0] * log_uniform(
        rng, 0.05, 1.2, hosts
    )
    load = np.minimum(load / load.mean(0), 2.2) * log_uniform(rng, 0.05, 1.2, hosts)
    # Real services are often managed before their first request, and have quiet spells.
    awake = np.arange(ticks)[:, None] >= rng.integers(-10, 20, hosts)
    awake &= lifetimes(rng, ticks, hosts, churn=0.2)
    load *= np.where(awake, 1, log_uniform(rng, 1e-4, 0.03, hosts))
    workload.demand[:, :, CPU, :1] = by_host(load, hosts)[:, :, 0]
    workload.owner_limit[:, CPU] = np.inf
    workload.owner_limit[:, MEMORY] *= 2
    workload.patience[_SERVICE] = 0  # its queue holds what waits
    return workload


def _lone_services(rng: Generator, hosts: int, ticks: int) -> Workload:
    return with_services(_served(rng, hosts, 1, ticks), rng)


def _services_and_jobs(rng: Generator, hosts: int, ticks: int) -> Workload:
    """Quick requests and close targets, since a slow service does not notice a job."""
    workload = _served(rng, hosts, 2, ticks)
    workload.demand[:, :, CPU, 0] /= 8
    return with_services(workload, rng, 0, batch_part=1, heavy_part=0.9, leeway=(1.5, 3.5))


def _step(hosts: Hosts, policy: Policy) -> Outcome:
    return hosts.step(proposal(policy, hosts.state, hosts.history), policy)


def _misses(hosts: Hosts) -> tuple[Array, Array, Mask]:
    """Whether the window's p99 is over the target, the cost of that, and where it is known."""
    latency = hosts.state.latency
    assert latency
    missed = latency.missed * 1.0
    return missed, missed + _BURN_COST * np.minimum(latency.burn, 20), latency.known


def _reserve(hosts: Hosts, policy: Policy, price: Array) -> Score:
    outcome = _step(hosts, policy)
    missed, cost, known = _misses(hosts)
    demand = np.maximum(outcome.demand[CPU_ROW], hosts.mean[CPU_ROW] / 2)
    reserved = np.minimum(outcome.share[CPU_ROW] / demand, 6)
    cost += 4 * price * (reserved - 1) + _WRITE_COST * outcome.changes[CPU_ROW]
    return Score(missed, outcome.share[CPU_ROW] / hosts.mean[CPU_ROW], -cost, known)


def _of_service(hosts: Hosts) -> list[Array]:
    assert hosts.queues
    own, coming = hosts.queues.services, hosts.workload.demand[hosts.source, hosts.tick]
    recent = hosts.history.usage(3).mean(0) + hosts.layout.tiny
    rise = np.log((coming + hosts.layout.tiny) / recent)[CPU_ROW]
    return [5 * rise, np.log(own.target_s / own.cpu_s / 15), 300 * own.paused]


def _of_neighbour(hosts: Hosts) -> list[Array]:
    assert hosts.queues and hosts.workload.disk
    own, disk = hosts.queues.services, hosts.workload.disk.of(hosts.source)
    busy, queue_s = disk.interference(np.fmax(hosts.state.usage[OPERATIONS_ROW], 0))
    coming = hosts.workload.demand[hosts.source, hosts.tick][OPERATIONS_ROW] * disk.cost_s
    spare_s = np.maximum(own.target_s - own.cpu_s - own.fixed_s, 1e-5)
    slow = busy * np.maximum(1 - spare_s / (2 * own.operations * queue_s + 1e-9), 0)
    return [np.log(slow + 1e-3) / 2 + 2, np.log(busy + 1e-3) / 2, coming[_JOB], 300 * own.paused]


def _budget(hosts: Hosts, policy: Policy, price: Array) -> Score:
    before = hosts.state.squeeze
    outcome = _step(hosts, policy)
    missed, cost, known = _misses(hosts)
    got = (outcome.served + 1e-6) / (outcome.demand + 1e-6)
    # Doubling a job's speed is worth the same whether it had a half or a hundredth.
    withheld = -np.log(np.clip(np.minimum(got[CPU_ROW], got[OPERATIONS_ROW])[_JOB], 1e-3, 1))
    written = ((hosts.state.squeeze != before) & hosts.alive).any((1, 2), keepdims=True)
    cost += 0.2 * np.sqrt(price) * withheld + _WRITE_COST * written
    return Score(missed, withheld + 0 * missed, -cost, known)


def _with_cold_memory(rng: Generator, hosts: int, ticks: int) -> Workload:
    kinds = ("steady", "periodic", "bursty", "jvm")
    workload = generate(
        rng, hosts, 4, ticks, kinds=kinds, guests=0, churn=0, sleepy=0.3, reuse=True
    )
    workload.owner_limit[:, MEMORY] *= 8  # no limit does the evicting
    return workload


def _offload(hosts: Hosts, policy: Policy, price: Array) -> Score:
    state, pages = hosts.state, hosts.pages
    assert pages
    saved_bytes = pages.saved_bytes
    _step(hosts, policy)
    size_bytes = np.maximum(hosts.mean[MEMORY_ROW] + pages.reuse.file_bytes, 1)
    harm = np.minimum(np.maximum(*harms(state)), 1)
    saved, before, moved = (
        each / size_bytes for each in (pages.saved_bytes, saved_bytes, pages.moved_bytes)
    )
    cost = np.minimum(_STALL_COST * harm / price, 10) + _MOVING_COST * moved
    # Paying for a saving at once, and charging for it when it is lost, is potential-based shaping.
    shaped = _SAVING_TICKS * (saved - before) - cost
    return Score(harm, 1 - saved, saved - cost, state.managed[MEMORY_ROW], shaped)


def _of_pages(hosts: Hosts) -> list[Array]:
    assert hosts.pages
    reuse, cores = hosts.pages.reuse, np.fmax(hosts.state.usage[CPU_ROW], 0.01)
    size_bytes = np.maximum(hosts.mean[MEMORY_ROW] + reuse.file_bytes, 1)
    found = [
        np.log(each * size_bytes / cores / 1e6) / 3 for each in (reuse.swap_in_s, reuse.read_s)
    ]
    for within_s in (10, 100, 1000):
        cold_bytes, returning_bytes = hosts.pages.outlook(within_s)
        found += [
            *(3 * cold_bytes / size_bytes),
            np.log(returning_bytes / size_bytes + 1e-4) / 2 + 2,
        ]
    return [*found, 5 * reuse.at_random, 2 * reuse.compressed]


def _pods(rng: Generator, hosts: int, ticks: int) -> Workload:
    return generate(rng, hosts, 12, ticks, guests=0, churn=0, sleepy=0.1)


def _ask(hosts: Hosts, policy: Policy, price: Array) -> Score:
    """One write, and the ticks until the next."""
    state = hosts.state
    state.rationed = state.managed[CPU_ROW]
    unserved, asked = np.zeros((2, *state.rank.shape))
    for tick in range(_HOLD_TICKS):
        with np.errstate(all="ignore"):
            proposed = with_asks(
                policy, proposal(policy, state, hosts.history), state, hosts.history
            )
        if not tick:
            asked = np.maximum(proposed[CPU_ROW], CPU.kind.floor)
        outcome = hosts.hold(np.where(hosts.layout.is_cpu, asked, state.owner_limit))
        unserved += outcome.unmet[CPU_ROW] / _HOLD_TICKS
    unserved, asked = (each / (hosts.mean[CPU_ROW] + 0.01) for each in (unserved, asked))
    return Score(unserved, asked, -np.minimum(unserved + price * asked, 3), state.rationed)


def _of_coming_minute(hosts: Hosts) -> list[Array]:
    ticks = (hosts.tick + np.arange(_HOLD_TICKS)[:, None]) % hosts.workload.ticks
    coming = hosts.workload.demand[hosts.source, ticks][:, *CPU_ROW] + 0.01
    peak = np.maximum(hosts.history.kept("lasting.peak", 2)[0][CPU_ROW], 0.01)
    amounts = coming.max(0), coming.mean(0), hosts.mean[CPU_ROW] + 0.01
    return [np.log(amount / peak) for amount in amounts]


_MISSED = "time over the target"
_AIMS = (0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.65, 0.8, 1)
_MARGINS = (0.8, 1, 1.2, 1.5, 2, 3, 5)
PROBLEMS = {
    "reserve": Problem(
        _lone_services,
        Control(guard=True),
        (6, 12),
        _reserve,
        _of_service,
        harm=_MISSED,
        spent="CPU reserved over demand",
        rules={
            "steering": {
                "own_aim": _AIMS[1::2],
                "gain": (0.05, 0.15),
                "least_headroom": (0.8, 0.9, 1.03),
            }
        },
    ),
    "budget": Problem(
        _services_and_jobs,
        Control(lend_spare=True),
        (2, 6),
        _budget,
        _of_neighbour,
        harm=_MISSED,
        spent="time that the job takes",
        rules={
            "steering": {"aim": _AIMS, "gain": (0.05, 0.15, 0.4)},
            "parties": {"step": (0.1, 0.3), "rest": (10, 60)},
        },
        in_logs=True,
    ),
    "offload": Problem(
        _with_cold_memory,
        Control(lend_spare=True, offload=Pace()),
        (6, 12),
        _offload,
        _of_pages,
        harm="slowdown",
        spent="part of the memory kept",
        rules={
            "pace": {"tolerance": (0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1)},
            "senpai": {"interval": (1, 6), "pressure": (0.001, 0.01), "probe": (0.01, 0.05)},
        },
    ),
    "ask": Problem(
        _pods,
        Control(),
        (50, 50),
        _ask,
        _of_coming_minute,
        harm="CPU unserved",
        spent="CPU asked over demand",
        rules={
            "peak": {"window": (16, 64), "margin": _MARGINS, "boost": (1.5, 2.5)},
            "vpa": {"half_life": (128, 1024), "percentile": (0.98,), "margin": _MARGINS[1:]},
            "deviation": {"window": (256,), "spread_window": (512,), "k": (0.5, 1, 2, 3, 4, 6)},
        },
        ticks_a_step=_HOLD_TICKS,
    ),
}
