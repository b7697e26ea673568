"""Containers with cold memory, and a store with room for it."""

import numpy as np
from numpy.random import Generator

from evrm.calculator.policy.offload import Pace, harms
from evrm.calculator.policy.protocol import Policy
from evrm.core.resources import MEMORY
from evrm.core.state import CPU_ROW, MEMORY_ROW, Array
from evrm_envs.generate import generate
from evrm_envs.host import Control, Hosts
from evrm_envs.lasting.problem import Problem, Score, step
from evrm_envs.workload import Workload

_SAVING_TICKS = 100  # the horizon of the recipe's discount
_STALL_COST = 0.5  # at the balanced price, a slowdown of 1% is worth a tenth of the memory
_MOVING_COST = 2.0  # compressing takes CPU; in ticks of saving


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
    step(hosts, policy)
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


OFFLOAD = Problem(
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
)
