"""Giving a generated workload a disk, services with latency targets, and batch work beside them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from evrm.core.resources import BEST_EFFORT, CPU, LATENCY, MIB, STANDARD
from evrm.core.state import CPU_ROW, Array
from evrm_envs.disk import Disk
from evrm_envs.generate import by_host, generate, log_uniform, phases
from evrm_envs.host import Control, Hosts
from evrm_envs.queues import Services
from evrm_envs.workload import Workload


def with_services(
    workload: Workload,
    rng: Generator,
    part: float = 0.25,
    batch_part: float = 0.5,
    heavy_part: float = 0.5,
    leeway: tuple[float, float] = (1.5, 10),
) -> Workload:
    """The first slot of each host is a service, and so is a `part` of the others.

    A `batch_part` of the rest are best-effort, and a `heavy_part` of those have spells of heavy
    work on the disk. `leeway` is the range of targets, over about the p99 of a service alone.
    """
    hosts, each = workload.hosts, (workload.hosts, 1, workload.instances)
    serving = (rng.random(each) < part) | (np.arange(workload.instances) == 0)
    batch = ~serving & (rng.random(each) < batch_part)
    heavy = batch & (rng.random(each) < heavy_part)
    disk = Disk(
        most_bytes_s=log_uniform(rng, 150 * MIB, 3000 * MIB, (hosts, 1, 1)),
        most_operations_s=log_uniform(rng, 5e3, 2e5, (hosts, 1, 1)),
        idle_latency_s=log_uniform(rng, 5e-5, 5e-4, (hosts, 1, 1)),
        request_bytes=np.where(heavy, log_uniform(rng, 16384, 2 * MIB, each), 8192),
        in_flight=np.where(heavy, log_uniform(rng, 4, 64, each), 1),
    )
    cores = workload.demand[:, :, CPU_ROW[1]]
    cpu_s = np.maximum(workload.mean[CPU_ROW], 1e-3) / log_uniform(rng, 50, 400, each)
    operations = rng.integers(0, 3, each) * serving
    operations[..., 0] = np.maximum(operations[..., 0], heavy.any(-1))
    fixed_s = log_uniform(rng, 1e-4, 1e-3, each)
    alone_s = 4 * (cpu_s + operations * disk.idle_latency_s) + fixed_s  # about its p99
    services = Services(
        target_s=np.where(serving, alone_s * log_uniform(rng, *leeway, each), np.inf),
        rank=np.select([serving, batch], [LATENCY, BEST_EFFORT], STANDARD),
        cpu_s=cpu_s,
        spread=rng.uniform(0.1, 0.5, each),
        workers=np.ceil(np.maximum(cores.max(1) / 0.7, 1)),
        operations=operations * 1.0,
        fixed_s=fixed_s,
        paused=log_uniform(rng, 2e-4, 6e-3, each),
        pause_s=alone_s * log_uniform(rng, 0.5, 3, each),
    )
    count = hosts * workload.instances
    on, off = log_uniform(rng, 20, 300, count), log_uniform(rng, 20, 300, count)
    spells = by_host(phases(rng, workload.ticks, on, off, np.full(count, 0.5))[0], hosts)
    operations_s = cores * (operations / cpu_s)[:, None] + spells * (heavy / disk.cost_s)[:, None]
    return with_disk(workload, disk, operations_s * workload.alive, services)


def with_disk(workload: Workload, disk: Disk, operations_s: Array, services: Services) -> Workload:
    """`operations_s` is the demand for the disk, [hosts, ticks, 1, instances]."""
    rows = operations_s * disk.request_bytes[:, None], operations_s
    added = np.ones((workload.hosts, len(rows), workload.instances))
    return replace(
        workload,
        demand=np.concatenate([workload.demand, *rows], 2, dtype=np.float32),
        present=np.concatenate([workload.present, added > 0], 1),
        owner_limit=np.concatenate([workload.owner_limit, added * np.inf], 1),
        disk=disk,
        services=services,
    )


@dataclass(frozen=True)
class Load:
    """One instance with steady demand. With `request_cpu_s` it is a service."""

    cores: float
    rank: int = LATENCY
    request_cpu_s: float = 0.0
    spread: float = 0.2
    workers: int = 1
    operations: float = 0.0  # of each request, on the disk
    fixed_s: float = 0.0
    paused: float = 0.0
    pause_s: float = 0.01
    target_s: float = 0.02
    operations_s: float = 0.0  # beside those of its requests
    request_bytes: float = 4096
    in_flight: float = 1


def one_host(
    loads: Sequence[Load], cores: float, control: Control | None = None, **disk: float
) -> Hosts:
    """For comparing the simulator with a real host. `disk` has the figures of a `Disk`."""

    def column(key: str) -> Array:
        return np.array([[[getattr(load, key) for load in loads]]])

    workload = generate(0, 1, len(loads), 2, kinds=["steady"], guests=0, churn=0)
    workload.demand[:, :, CPU] = column("cores")
    serving = column("request_cpu_s") > 0
    cpu_s = np.where(serving, column("request_cpu_s"), 1.0)
    services = Services(
        np.where(serving, column("target_s"), np.inf),
        column("rank").astype(int),
        cpu_s,
        *map(column, ("spread", "workers", "operations", "fixed_s", "paused", "pause_s")),
    )
    figures = {key: np.full((1, 1, 1), float(value)) for key, value in disk.items()}
    shared = Disk(**figures, request_bytes=column("request_bytes"), in_flight=column("in_flight"))
    operations_s = column("operations_s") + column("cores") / cpu_s * column("operations")
    workload = with_disk(workload, shared, np.stack([operations_s] * 2, 1), services)
    room = np.full((len(workload.layout), 1), 2.0)
    room[CPU] = cores / column("cores").sum()
    return Hosts(workload, np.zeros(1, int), room, control or Control())
