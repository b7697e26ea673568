"""The simulated host behind the Monitor and Executor contract, for `--backend sim` and the demo."""

import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from evrm.backends.sim import SPEC
from evrm.core.contracts import (
    Backend,
    Executor,
    Instance,
    Limits,
    Monitor,
    Sample,
    Settings,
    Target,
)
from evrm.core.errors import GoneError
from evrm.core.resources import COMMON, CPU, MEMORY, NET_IN, NET_OUT, Resource
from evrm.core.state import COMMON_LAYOUT, total
from evrm_envs.generate import generate
from evrm_envs.host import Control, Hosts, Outcome

# Name, kind of workload, and whether it is a guest.
_CAST = (
    ("web", "bursty", False),
    ("api", "jvm", False),
    ("reports", "periodic", False),
    ("builder", "batch", False),
    ("cache", "leaking", False),
    ("database-vm", "steady", True),
)
_TAPE_TICKS = 1800  # after which the load repeats
_PERIODS_A_SECOND = 10


@dataclass(frozen=True)
class Totals:
    """One resource since the start. Amounts are summed over instances and seconds."""

    demand: float
    served: float
    unmet: float  # the part of demand not served in its own second, with lent capacity counted
    slack: float  # the part of the shares that went unused


class SimMonitor(Monitor):
    """Plays the host up to the clock's time whenever it is looked at or changed."""

    resources = COMMON

    def __init__(self, seed: int, clock: Callable[[], float], instances: int, churn: float) -> None:
        cast = [_CAST[slot % len(_CAST)] for slot in range(instances)]
        self._names = [
            name + (f"-{slot // len(_CAST) + 1}" if instances > len(_CAST) else "")
            for slot, (name, _, _) in enumerate(cast)
        ]
        kinds, guests = [kind for _, kind, _ in cast], np.array([guest for *_, guest in cast])
        workload = generate(
            seed, 1, instances, _TAPE_TICKS, kinds=kinds, guests=guests, churn=churn
        )
        self._hosts = Hosts(workload, np.zeros(1, int), 1.0, Control())
        # The owners have divided all of the host but a fifth of its memory.
        self._hosts.state.pool = total(workload.owner_limit) * np.where(COMMON_LAYOUT.rate, 1, 1.25)
        self._clock, self._began_s, self._played_s = clock, clock(), 0.0
        self._lock = threading.Lock()
        self._counters = np.zeros((2, len(COMMON), instances))  # use and pressure, over time
        self._kills, self._memory_bytes = np.zeros(instances), np.zeros(instances)
        self._sums = np.zeros((5, len(COMMON), instances))
        self._running: dict[int, Instance] = {}
        self._slots: dict[str, int] = {}
        self._started = 0
        self._note_arrivals()

    def instances(self) -> Sequence[Instance]:
        with self._lock:
            self._catch_up()
            return list(self._running.values())

    def sample(self, instance: Instance) -> Sample | None:
        with self._lock:
            self._catch_up()
            if (slot := self._slots.get(instance.id)) is None:
                return None
            used, pressed = self._counters[:, :, slot].tolist()
            memory_bytes = float(self._memory_bytes[slot])
            held_bytes = float(self._hosts.state.held_bytes[0, 0, slot])
            return Sample(
                time_s=self._began_s + self._played_s,
                cpu_s=used[CPU],
                periods=self._played_s * _PERIODS_A_SECOND,
                throttled_periods=pressed[CPU] * _PERIODS_A_SECOND,
                memory_bytes=memory_bytes,
                resident_bytes=held_bytes if instance.balloon else memory_bytes,
                cache_bytes=0.0,  # its programs read no files, and are not offloaded
                offloaded_bytes=0.0,
                memory_stall_s=pressed[MEMORY],
                oom_kills=float(self._kills[slot]),
                used={NET_IN: used[NET_IN], NET_OUT: used[NET_OUT]},
            )

    def glance(self, instance: Instance) -> Sample | None:
        return self.sample(instance)

    def pool(self, managed_ids: frozenset[str]) -> Mapping[Resource, float]:
        return dict(zip(COMMON, self._hosts.state.pool[0, :, 0].tolist(), strict=True))

    def totals(self) -> dict[str, Totals]:
        """By resource name. With nobody managing the host, these are the static limits' figures."""
        with self._lock:
            self._catch_up()
            demand, served, *_ = self._sums.sum(-1)
            wanted, _, unmet, covered, share = (
                self._sums / (self._hosts.mean[0] + COMMON_LAYOUT.tiny)
            ).sum(-1)
        unmet, slack = unmet / (wanted + 1e-12), (share - covered) / (share + 1e-12)
        rows = np.array([demand, served, unmet, slack]).T.tolist()
        return {name: Totals(*row) for name, row in zip(COMMON, rows, strict=True)}

    def settings(self, id: str, changes: Settings) -> Settings:
        """Make `changes`, then give each resource's [share, ceiling]."""
        with self._lock:
            self._catch_up()
            if (slot := self._slots.get(id)) is None:
                raise GoneError(f"the simulated instance {id} has ended")
            share, ceiling = (
                a[0, :, slot] for a in (self._hosts.state.share, self._hosts.state.ceiling)
            )
            for name, pair in changes.items():
                share[COMMON.index(name)], ceiling[COMMON.index(name)] = pair
            return dict(zip(COMMON, np.array([share, ceiling]).T.tolist(), strict=True))

    def _catch_up(self) -> None:
        now_s, hosts = self._clock() - self._began_s, self._hosts
        # Samples taken one after another are of the same moment, unless a tick has ended.
        while now_s >= min(self._played_s + 0.02, tick_end_s := math.floor(self._played_s) + 1):
            until_s = min(now_s, tick_end_s)
            whole = until_s == tick_end_s
            state = hosts.state
            outcome = hosts.run(state.share, state.ceiling, guard=False) if whole else hosts.peek()
            self._count(outcome, until_s - self._played_s)
            self._played_s = until_s
            if whole:
                self._note_arrivals()

    def _count(self, outcome: Outcome, seconds: float) -> None:
        served = outcome.served
        unmet = np.minimum(outcome.demand, outcome.offered - served) + outcome.held_up
        self._counters += np.concatenate([served, self._hosts.state.pressure]) * seconds
        amounts = [outcome.demand + outcome.held_up, served, unmet, outcome.covered, outcome.share]
        self._sums += np.concatenate(amounts) * seconds
        self._kills += outcome.killed[0, 0]
        self._memory_bytes = served[0, MEMORY].copy()

    def _note_arrivals(self) -> None:
        state = self._hosts.state
        for slot, alive in enumerate(self._hosts.alive[0, 0].tolist()):
            if not alive and slot in self._running:
                del self._slots[self._running.pop(slot).id]
            elif alive and slot not in self._running:
                self._started += 1
                limits = state.owner_limit[0, :, slot]
                guest = bool(state.hard_memory[0, 0, slot])
                state.share[0, :, slot] = state.ceiling[0, :, slot] = limits
                state.held_bytes[0, 0, slot] = limits[MEMORY]
                self._memory_bytes[slot] = state.usage[0, MEMORY, slot]
                self._slots[f"sim-{self._started}"] = slot
                self._running[slot] = Instance(
                    f"sim-{self._started}",
                    self._names[slot],
                    labels={"evrm.enable": "true"},
                    maximums={MEMORY: float(limits[MEMORY])} if guest else {},
                    balloon=guest,
                )


class SimExecutor(Executor):
    """One knob a resource, holding [share, ceiling]."""

    endpoint = "sim"

    def __init__(self, monitor: SimMonitor) -> None:
        self._monitor = monitor

    def read(self, id: str, expected: Settings) -> Settings:
        return self._monitor.settings(id, {})

    def limits(self, settings: Settings) -> Limits:
        return Limits(cpu_cores=settings["cpu"][1], memory_bytes=settings["memory"][1])

    def plan(
        self, instance: Instance, target: Target, original: Settings, now: Settings
    ) -> Settings:
        wanted = {
            str(resource): [float(share), float(target.ceiling[resource])]
            for resource, share in target.share.items()
        }
        return {name: pair for name, pair in wanted.items() if now.get(name) != pair}

    def write(self, id: str, changes: Settings) -> None:
        self._monitor.settings(id, changes)


def sim_backend(
    seed: int = 0,
    clock: Callable[[], float] = time.monotonic,
    *,
    instances: int = len(_CAST),
    churn: float = 0.0,
) -> Backend:
    """Opted-in containers and guests under static limits. A part `churn` of them come and go."""
    monitor = SimMonitor(seed, clock, instances, churn)
    return Backend("sim", monitor, SimExecutor(monitor), SPEC.can)
