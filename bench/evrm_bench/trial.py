"""One run: a scenario's jobs under one policy, watched from the kernel's side."""

import contextlib
import math
import threading
import time
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from evrm.core.errors import EvrmError, GoneError
from evrm_bench.contender import Contender
from evrm_bench.manager import Manager, managing
from evrm_bench.results import JobRecord, Measures, Track
from evrm_bench.scenario import STATIC, Scenario, Tenant
from evrm_bench.stage import Interruption, Options, Outcome, Reading, Stage

# Whole CPU periods, so that throttled use reads evenly, but no divisor of the daemon's tick.
_SAMPLE_S = 0.3
_STATUS_S = 0.5


class Watch:
    """Use and limits come from the kernel. Shares exist only in the daemon, which is asked."""

    def __init__(
        self, scenario: Scenario, contender: Contender, stage: Stage, manager: Manager | None
    ) -> None:
        self._scenario, self._contender, self._stage = scenario, contender, stage
        self._manager, self._asked_s = manager, -math.inf
        self._status: dict[str, Any] = {}
        self._began_s = time.monotonic()
        self._last = {tenant.name: stage.read(tenant) for tenant in scenario.tenants}
        self.time_s: list[float] = []
        self.tracks: dict[str, dict[str, Track]] = defaultdict(lambda: defaultdict(Track))
        self.deciders: set[str] = set()

    def sample(self) -> None:
        now_s = time.monotonic() - self._began_s
        elapsed_s = now_s - (self.time_s[-1] if self.time_s else 0)
        readings = {tenant: self._stage.read(tenant) for tenant in self._scenario.tenants}
        if self._manager and now_s - self._asked_s > _STATUS_S:
            self._status, self._asked_s = self._manager.status(), now_s
            self.deciders.update(each["policy"] for each in self._status.values())
        self.time_s.append(round(now_s, 3))
        for tenant, reading in readings.items():
            before, self._last[tenant.name] = self._last[tenant.name].counters, reading
            rates = {
                key: (count - before.get(key, math.nan)) / elapsed_s
                for key, count in reading.counters.items()
            }
            for resource, use in (reading.levels | rates).items():
                share, ceiling = self._allocation(tenant, resource, reading)
                self.tracks[tenant.name][resource].add(use, share, ceiling)

    def _allocation(self, tenant: Tenant, resource: str, reading: Reading) -> tuple[float, float]:
        """The share and the ceiling."""
        scenario, contender = self._scenario, self._contender
        seen = self._status.get(tenant.name, {}).get(resource, {})
        ceiling = reading.limits.get(resource, seen.get("ceiling") or math.inf)
        if resource == "net_out" and contender.policy == STATIC and tenant.serves_web:
            ceiling = (scenario.pool.net or 0) / sum(each.serves_web for each in scenario.tenants)
        unlent = resource == "cpu" and contender.settings.get("refinement.lend_spare") is False
        if not contender.managed or scenario.guests or unlent:
            return ceiling, ceiling
        return seen.get("share", math.nan), ceiling

    def mean(self, resource: str, kind: str, from_s: float) -> float | None:
        """The sum over tenants, averaged over time. None if it is unknown or unlimited."""
        series = [getattr(t[resource], kind) for t in self.tracks.values() if resource in t]
        if not series:
            return None
        times, totals = np.array(self.time_s), np.array(series, float).sum(0)
        weights = np.diff(times, prepend=0) * (times >= min(from_s, times[-1])) * ~np.isnan(totals)
        return float(np.nan_to_num(totals) @ weights / weights.sum()) if weights.any() else None


@dataclass
class Trial:
    scenario: Scenario
    contender: Contender
    stage: Stage
    prefix: str
    options: Options
    seed: int
    logs: Path
    stop: Interruption

    def run(self) -> Measures:
        self.logs.mkdir(parents=True, exist_ok=True)
        self._over = threading.Event()
        self._jobs: list[JobRecord] = []
        self._outcomes: list[Outcome] = []
        # The tenants are removed before the threads are awaited, which ends any job still running.
        with ThreadPoolExecutor(len(self.scenario.tenants)) as pool, contextlib.ExitStack() as undo:
            undo.enter_context(self.stage.occupied(self.contender))
            manager = None
            if self.contender.managed:
                confined = (self.scenario, self.contender, self.stage, self.prefix)
                log = self.logs / "evrm.log"
                daemon = managing(*confined, self.options.model, log, self.stop)
                manager = undo.enter_context(daemon)
                # Jobs start at another moment of the daemon's tick in each round: steps of the
                # golden section spread any number of rounds evenly over it.
                self.stop.wait((self.scenario.settle + self.seed * 0.382 % 1) * self.options.scale)
            undo.callback(self._over.set)
            try:
                return self._measure(pool, manager)
            except GoneError as error:  # it may be the policy's doing, so it counts against it
                return self._given_up(str(error))

    def _given_up(self, problem: str) -> Measures:
        return Measures(
            problem=problem,
            # A guest cannot be asked while its shell is busy with a job.
            oom_kills=0 if self.scenario.guests else self.stage.harm()[0],
            failed_requests=sum(outcome.failed_requests for outcome in self._outcomes),
            jobs=list(self._jobs),
        )

    def _measure(self, pool: ThreadPoolExecutor, manager: Manager | None) -> Measures:
        scenario, daemon_before_s = self.scenario, manager.cpu_s() if manager else 0.0
        watch = Watch(scenario, self.contender, self.stage, manager)
        began_s = self._began_s = time.monotonic()
        turns: dict[str | None, Future[None]] = {}
        for tenant in scenario.tenants:
            turns[tenant.name] = pool.submit(self._play, tenant, turns.get(tenant.after))
        late = False
        while wait(turns.values(), _SAMPLE_S).not_done and not late:
            self.stop.wait(0)
            watch.sample()
            late = time.monotonic() - began_s > scenario.timeout
        span_s = time.monotonic() - began_s
        if late:
            return self._given_up(f"it did not finish within {scenario.timeout:g} s")
        for turn in turns.values():
            turn.result()
        if span_s - (watch.time_s or [0])[-1] > _SAMPLE_S / 2 or not watch.time_s:
            watch.sample()

        oom_kills, short_s = self.stage.harm()
        problem = next((f"{j.tenant}: {j.problem}" for j in self._jobs if j.problem), None)
        latencies_s = [each for outcome in self._outcomes for each in outcome.latencies_s]
        lead_in_s = max((job.requests.lead_in for job in scenario.jobs if job.requests), default=0)
        figures = {
            "seconds": sum(job.seconds or 0 for job in self._jobs),
            "span_s": span_s,
            "short_s": short_s,
            "daemon_cores": (manager.cpu_s() - daemon_before_s) / span_s if manager else None,
        }
        for percent in (50, 99) if latencies_s else ():
            figures[f"p{percent}_s"] = float(np.percentile(latencies_s, percent))
        for resource in ("cpu", "memory"):
            for kind in ("use", "share", "ceiling"):
                mean = watch.mean(resource, kind, lead_in_s * self.options.scale)
                figures[f"{resource}_{kind}"] = mean
        return Measures(
            problem=problem,
            figures={} if problem else {k: v for k, v in figures.items() if v is not None},
            oom_kills=oom_kills,
            failed_requests=sum(outcome.failed_requests for outcome in self._outcomes),
            deciders=sorted(watch.deciders),
            jobs=self._jobs,
            time_s=watch.time_s,
            tracks=watch.tracks,
        )

    def _play(self, tenant: Tenant, after: Future[None] | None) -> None:
        if after:
            wait([after])
        for number, job in enumerate(tenant.jobs, 1):
            if self._over.wait(job.at * self.options.scale):
                return
            start_s = time.monotonic()
            try:
                outcome = self.stage.run(tenant, job, self.seed)
            except EvrmError as error:
                outcome = Outcome(problem=str(error))
            seconds = outcome.seconds or time.monotonic() - start_s
            self._outcomes.append(outcome)
            self._jobs.append(
                JobRecord(
                    tenant=tenant.name,
                    tool=self.stage.tool(job),
                    start_s=start_s - self._began_s,
                    seconds=None if outcome.problem or job.spin else seconds,
                    problem=outcome.problem,
                )
            )
            (self.logs / f"{tenant.name}-{number}.log").write_text(outcome.output, "utf-8")
