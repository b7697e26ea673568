"""Sweeping the rules over their parameters and the agent over its price, on all cores."""

import math
import multiprocessing
import os
import signal
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from evrm.calculator.actor import Agent
from evrm.calculator.model import Model
from evrm.calculator.policies import RULES
from evrm.calculator.state import Policy
from evrm_envs.evaluation import grids
from evrm_envs.evaluation.curves import deciding, points
from evrm_envs.evaluation.tally import Oracle, Setting, Tally, play
from evrm_envs.host import Control
from evrm_envs.workload import Workload

# Called with a stage's name, and its settings done and in all.
Progress = Callable[[str, int, int], None]
Job = tuple[Callable[..., Policy] | None, Sequence[Setting]]

_BATCH_INSTANCES = 2500  # enough to hide numpy's cost a call, and few enough to stay in the cache
_MAX_ROUNDS = 30
_workload: Workload  # in a worker


@dataclass(frozen=True)
class Swept:
    """One policy name and one setting for each entry of the tally."""

    names: list[str]
    settings: list[Setting]
    tally: Tally


class Sweeper:
    def __init__(
        self,
        workload: Workload,
        control: Control,
        progress: Progress = lambda *_: None,
        jobs: int | None = None,
    ) -> None:
        self.workload, self.control, self._progress = workload, control, progress
        self._jobs = jobs or min(len(os.sched_getaffinity(0)), 16)
        self._pool = None
        if self._jobs > 1:
            context = multiprocessing.get_context("spawn")
            self._pool = ProcessPoolExecutor(self._jobs, context, _start_worker, (workload,))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def agent(self, model: Model) -> Swept:
        settings = [{"price": price} for price in grids.PRICES]
        tally = self._play("agent", [(partial(Agent, model), settings)])
        return Swept(["ddpg"] * len(settings), settings, tally)

    def references(self) -> Swept:
        """No limits, and the oracle."""
        margins = [{"margin": margin} for margin in (1.0, 1.2, 1.5, 2.0)]
        tally = self._play("oracle", [(None, [{}]), (Oracle, margins)])
        return Swept(["no limits"] + ["oracle"] * len(margins), [{}, *margins], tally)

    def rules(self) -> Swept:
        """The first grids, then the neighbours of the best settings until none is left untried."""
        swept = Swept([], [], self._play_nothing())
        wanted = {rule: grids.first_settings(rule) for rule in grids.GRIDS}
        for number in range(1, _MAX_ROUNDS + 1):
            jobs = [(RULES[rule], settings) for rule, settings in wanted.items()]
            swept = Swept(
                swept.names + [rule for rule, settings in wanted.items() for _ in settings],
                swept.settings + [setting for settings in wanted.values() for setting in settings],
                Tally.joined([swept.tally, self._play(f"rules, round {number}", jobs)]),
            )
            if not (wanted := untried_neighbours(swept)):
                break
        return swept

    def _play_nothing(self) -> Tally:
        slots = self.workload.hosts * self.workload.instances
        return Tally(*np.zeros((8, 0, 2, self.workload.demand.shape[2], slots)))

    def _play(self, stage: str, jobs: Sequence[Job]) -> Tally:
        instances = 2 * self.workload.hosts * self.workload.instances
        count = sum(len(settings) for _, settings in jobs)
        most = min(max(_BATCH_INSTANCES // instances, 1), math.ceil(count / self._jobs))
        batches: list[Job] = []
        for make, settings in jobs:
            size = math.ceil(len(settings) / math.ceil(len(settings) / most))
            batches += [(make, settings[at : at + size]) for at in range(0, len(settings), size)]
        done = 0
        self._progress(stage, done, count)
        if self._pool is None:
            tallies = []
            for batch in batches:
                tallies.append(play(self.workload, self.control, *batch))
                self._progress(stage, done := done + len(batch[1]), count)
            return Tally.joined(tallies)
        futures: list[Future[Tally]] = [
            self._pool.submit(_play_in_worker, self.control, batch) for batch in batches
        ]
        for future in as_completed(futures):
            self._progress(stage, done := done + len(future.result().demand), count)
        return Tally.joined([future.result() for future in futures])


def best_settings(rules: Swept) -> list[int]:
    """The entries that the envelope is read from, in any pool and for any resource."""
    slack, unmet = points(rules.tally)
    best: set[int] = set()
    for pool, resource in np.argwhere(rules.tally.demand[0].any(-1)):
        best |= deciding(slack[:, pool, resource], unmet[:, pool, resource])
    return sorted(best)


def untried_neighbours(rules: Swept) -> dict[str, list[Setting]]:
    tried = list(zip(rules.names, rules.settings, strict=True))
    wanted: dict[str, list[Setting]] = {}
    for rule, best in [tried[index] for index in best_settings(rules)]:
        for setting in grids.neighbours(rule, best):
            if (rule, setting) not in tried:
                tried.append((rule, setting))
                wanted.setdefault(rule, []).append(setting)
    return wanted


def _start_worker(workload: Workload) -> None:
    global _workload
    _workload = workload
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends a worker without a traceback


def _play_in_worker(control: Control, batch: Job) -> Tally:
    return play(_workload, control, *batch)
