"""The simulator's offload against that of the real services in `memory-stack`.

From the repository, with the folder of that benchmark: python -m benchmarks.memory_check DIR

How often each service touches its pages is fitted to the runs in which something other than EVRM
took its memory. The simulator then plays EVRM's pace, which it has seen no run of.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from evrm.calculator.policy.catalogue import make_policy
from evrm.calculator.policy.offload import Pace
from evrm.core.resources import CPU, GIB, MEMORY, MIB
from evrm.core.state import Array
from evrm_bench.results import Run, load_runs
from evrm_bench.scenario import ROOMY, SMALLER
from evrm_envs.generate import generate
from evrm_envs.host import Control, Hosts

Series = dict[str, Array]
PAGE_BYTES = 4096
KINDS = ("anon", "file")
# The load's own skew, and the least that a kernel knows, as after the benchmark's reset.
ASSUMED = {"heap_used": 1, "files_used": 1, "skew": 1, "at_random": 0.3}


def by_second(run: Run, seconds: int) -> Series:
    """The kernel's figures under the paced load, as {key: [second, service]}."""
    track = run.stack
    time_s = np.array(track.time_s) - track.time_s[track.phases["act"]]
    services = track.services.values()
    series = {
        key: np.array([np.interp(range(seconds + 1), time_s, own[key]) for own in services]).T
        for key in next(iter(services))
    }
    shared_bytes = series["shmem_bytes"]
    series["anon_bytes"] += shared_bytes
    series["file_bytes"] -= shared_bytes
    return series


def mean(runs: list[Run], seconds: int) -> Series:
    each = [by_second(run, seconds) for run in runs]
    return {key: np.mean([one[key] for one in each], 0) for key in each[0]}


def host(
    heap_bytes: Array | float,
    cores: Array,
    traits: dict[str, Array | float],
    offload: Pace | None = None,
) -> Hosts:
    count = len(cores)
    workload = generate(0, 1, count, 1000, guests=0, churn=0, reuse=True)
    demand = np.full_like(workload.demand, 1e6)
    demand[0, :, CPU], demand[0, :, MEMORY] = cores, heap_bytes
    traits = {key: np.zeros((1, 1, count)) + value for key, value in (ASSUMED | traits).items()}
    limits = np.zeros((1, 4, count)) + np.array([[4], [4 * GIB], [1e7], [1e7]])
    reuse = replace(workload.reuse, **traits)
    workload = replace(workload, demand=demand, owner_limit=limits, reuse=reuse)
    hosts = Hosts(workload, np.zeros(1, int), 20.0, Control(lend_spare=True, offload=offload))
    hosts.state.pool[0, MEMORY] = 64 * GIB
    return hosts


def touches_s(kind: str, squeezed: Series, cores: Array) -> Array:
    """The rate at which one kind of page, taken as in the real runs, comes back as often."""
    resident_bytes, refaults = squeezed[f"{kind}_bytes"], squeezed[f"{kind}_refaults"]
    heap_bytes, file_bytes = (resident_bytes[0] if each == kind else 1 for each in KINDS)
    rate = np.full(len(cores), 1000.0)
    for _ in range(6):
        traits = {"file_bytes": file_bytes, "heap_touches_s": rate, "file_touches_s": rate}
        hosts = host(heap_bytes, cores, traits | {"swap_in_s": 0, "read_s": 0})
        state, pages = hosts.state, 1e-9
        for left_bytes in resident_bytes[1:]:
            hosts.step(state.share)
            hosts.pages.offload(state.resident_bytes - left_bytes)
            pages += (state.swap_in_bytes_s + state.refault_bytes_s)[0, 0] / PAGE_BYTES
        rate = np.clip(rate * (refaults[-1] - refaults[0]) / pages, 1, 1e6)
    return rate


def waits_s(smaller: Series) -> Array:
    """For a page from the store, and for one from its file. `memory.high` would add stalls."""
    grown = {key: values[-1] - values[0] for key, values in smaller.items()}
    pages = np.array([grown[f"{kind}_refaults"] for kind in KINDS]).T
    return np.linalg.lstsq(pages, np.maximum(grown["stall_s"], grown["io_stall_s"]))[0]


def simulated(
    roomy: Series, squeezed: Series, smaller: Series, seconds: int
) -> tuple[Array, Array]:
    """By second and service: the bytes resident, and the pages that have come back."""
    cores = (roomy["cpu_s"][-1] - roomy["cpu_s"][0]) / seconds
    traits = {"file_bytes": roomy["file_bytes"][0]}
    traits["swap_in_s"], traits["read_s"] = waits_s(smaller)
    traits["heap_touches_s"], traits["file_touches_s"] = (
        touches_s(kind, squeezed, cores) for kind in KINDS
    )
    hosts, policy = host(roomy["anon_bytes"][0], cores, traits, Pace()), make_policy("threshold")
    state, seen = hosts.state, []
    for _ in range(seconds + 1):
        hosts.step(policy.propose(state, hosts.history), policy)
        back_bytes = state.swap_in_bytes_s + state.refault_bytes_s
        seen.append([state.resident_bytes[0, 0], back_bytes[0, 0] / PAGE_BYTES])
    resident_bytes, pages = np.array(seen).transpose(1, 0, 2)
    return resident_bytes, pages.cumsum(0)


def main(folder: str) -> None:
    runs = [run for run in load_runs(Path(folder)) if run.stack and not run.problem]
    track = runs[0].stack
    began_s, from_s, end_s = (
        track.time_s[track.phases[phase]] for phase in ("act", "latency", "throughput")
    )
    first, seconds = int(from_s - began_s), int(end_s - began_s)
    roomy = mean([run for run in runs if run.policy == ROOMY], seconds)
    squeezed = mean([run for run in runs if run.policy != ROOMY and not run.deciders], seconds)
    smaller = mean([run for run in runs if run.policy.startswith(SMALLER)], seconds)
    real = mean([run for run in runs if run.policy == "ddpg"], seconds)
    sides = [
        tuple(sum(real[f"{kind}_{key}"] for kind in KINDS) for key in ("bytes", "refaults")),
        simulated(roomy, squeezed, smaller, seconds),
    ]
    start_mib = (roomy["anon_bytes"][0] + roomy["file_bytes"][0]) / MIB
    mib = [resident_bytes[first:].mean(0) / MIB for resident_bytes, _ in sides]
    pages_s = [(pages[-1] - pages[first]) / (seconds - first) for _, pages in sides]
    columns = np.array([start_mib, *mib, *pages_s])
    print("service      MiB at the start   MiB real/simulated   pages back a second")
    for name, row in zip([*track.services, "all"], [*columns.T, columns.sum(1)], strict=True):
        print("{:12} {:<18.0f} {:4.0f} / {:<13.0f} {:4.1f} / {:.1f}".format(name, *row))


if __name__ == "__main__":
    main(*sys.argv[1:])
