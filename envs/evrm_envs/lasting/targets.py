"""Services with a latency target: alone for `reserve`, and beside a job for `budget`."""

import numpy as np
from numpy.random import Generator

from evrm.calculator.policy.protocol import Policy
from evrm.core.resources import CPU, MEMORY
from evrm.core.state import CPU_ROW, Array, Mask
from evrm_envs.disk import OPERATIONS_ROW
from evrm_envs.generate import by_host, generate, lifetimes, log_uniform, phases, wander
from evrm_envs.host import Control, Hosts
from evrm_envs.lasting.problem import Problem, Score, step
from evrm_envs.services import with_services
from evrm_envs.workload import Workload

_SERVICE, _JOB = np.s_[..., :1], np.s_[..., 1:]
_BURN_COST = 0.01  # slow requests count a little even while the window holds
_WRITE_COST = 0.002
_MISSED = "time over the target"
_AIMS = (0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.65, 0.8, 1)


def _served(rng: Generator, hosts: int, instances: int, ticks: int) -> Workload:
    """Each host's first instance has a load that drifts, jitters, and steps up and down."""
    workload = generate(rng, hosts, instances, ticks, kinds=["batch"], guests=0, churn=0)
    load = wander(rng, ticks, rng.uniform(0, 0.3, hosts), log_uniform(rng, 10, 300, hosts))
    load *= wander(rng, ticks, log_uniform(rng, 0.005, 0.2, hosts), log_uniform(rng, 1, 4, hosts))
    on, off = log_uniform(rng, 3, 60, hosts), log_uniform(rng, 30, 600, hosts)
    raised = phases(rng, ticks, on, off, np.full(hosts, 0.6))[0]
    load *= 1 + raised * log_uniform(rng, 0.05, 1.2, hosts)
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


def _misses(hosts: Hosts) -> tuple[Array, Array, Mask]:
    """Whether the window's p99 is over the target, the cost of that, and where it is known."""
    latency = hosts.state.latency
    assert latency
    missed = latency.missed * 1.0
    return missed, missed + _BURN_COST * np.minimum(latency.burn, 20), latency.known


def _reserve(hosts: Hosts, policy: Policy, price: Array) -> Score:
    outcome = step(hosts, policy)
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
    outcome = step(hosts, policy)
    missed, cost, known = _misses(hosts)
    got = (outcome.served + 1e-6) / (outcome.demand + 1e-6)
    # Doubling a job's speed is worth the same whether it had a half or a hundredth.
    withheld = -np.log(np.clip(np.minimum(got[CPU_ROW], got[OPERATIONS_ROW])[_JOB], 1e-3, 1))
    written = ((hosts.state.squeeze != before) & hosts.alive).any((1, 2), keepdims=True)
    cost += 0.2 * np.sqrt(price) * withheld + _WRITE_COST * written
    return Score(missed, np.broadcast_to(withheld, missed.shape), -cost, known)


RESERVE = Problem(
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
)
BUDGET = Problem(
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
)
