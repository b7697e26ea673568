"""Running whatever a results folder still lacks, with the policies interleaved."""

import contextlib
import math
import os
import platform
import re
import secrets
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from evrm.calculator.policy.catalogue import file_of
from evrm.core.errors import EvrmError
from evrm.core.resources import show
from evrm.core.units import printable
from evrm.platform import host
from evrm_bench.containers import Containers
from evrm_bench.contender import Contender, parse_contender, policy_name
from evrm_bench.drawn_mix import draw_mix
from evrm_bench.guests import Guests
from evrm_bench.mixes.stage import MixStage
from evrm_bench.results import (
    Measures,
    Metric,
    Run,
    Setting,
    check_comparable,
    digest,
    load_runs,
    run_name,
    save_run,
)
from evrm_bench.scenario import (
    OWNER,
    AnyScenario,
    MixScenario,
    Scenario,
    StackScenario,
    load_scenario,
)
from evrm_bench.stack.host import describe_swap
from evrm_bench.stack.stage import StackStage
from evrm_bench.stage import Interruption, Options
from evrm_bench.summary import describe_run
from evrm_bench.target_scenario import TargetScenario
from evrm_bench.targets.stage import TargetStage
from evrm_bench.trial import Trial


@dataclass(frozen=True)
class _Plan:
    setting: Setting
    stage: Containers | Guests | MixStage | StackStage | TargetStage
    measure: Callable[[Contender, int, Path], Measures]  # of a round, with a folder for logs
    missing: list[tuple[int, Contender]]


def interleaved(contenders: Sequence[Contender], rounds: int) -> list[tuple[int, Contender]]:
    """Every policy once a round, each round starting one further on, so that drift hits all."""
    count = len(contenders)
    return [(n + 1, contenders[(n + i) % count]) for n in range(rounds) for i in range(count)]


def run_session(
    names: Sequence[str],
    policies: Sequence[str],
    rounds: int | None,
    out: Path,
    options: Options,
    budget_s: float = math.inf,
) -> int:
    """Returns how many runs are still missing when the budget is spent."""
    deadline_s, stop = time.monotonic() + budget_s, Interruption()
    runs = load_runs(out)
    with stop.catching(), tempfile.TemporaryDirectory(prefix="evrm-bench-") as scratch:
        Path(scratch).chmod(0o711)  # QEMU may run as a user of its own
        # Everything is checked before the first run, so that a mistake costs no hour.
        planner = _Planner(policies, rounds, runs, Path(scratch), options, stop)
        plans = list(planner.plans(_scenarios(names)))
        labels = {contender.label for plan in plans for _, contender in plan.missing}
        # Earlier runs of the agent are checked too, unless their label names the model.
        if any(map(_takes_the_model, labels)):
            labels |= {run.policy for run in runs if _takes_the_model(run.policy)}
        models = {label: _model_digest(label, options) for label in labels}
        for plan in plans:
            check_comparable(out, runs, plan.setting, models)
        total = left = sum(len(plan.missing) for plan in plans)
        for plan in plans:
            with contextlib.ExitStack() as undo:
                for index, (number, contender) in enumerate(plan.missing):
                    if time.monotonic() + _expected_s(runs, plan.setting, contender) > deadline_s:
                        return left
                    if index == 0:
                        undo.enter_context(plan.stage.open())
                    what = f"{plan.setting.scenario}, {contender.label}, round {number}"
                    _say(f"[{total - left + 1}/{total}] {what}", end=": ")
                    try:
                        runs.append(
                            _run(plan, contender, number, models[contender.label], out, stop)
                        )
                    except BaseException:
                        _say("stopped")
                        raise
                    save_run(out, runs[-1])
                    _say(describe_run(runs[-1]))
                    left -= 1
    return 0


def _scenarios(names: Sequence[str]) -> dict[str, AnyScenario]:
    scenarios: dict[str, AnyScenario] = {}
    for name, scenario in map(load_scenario, names):
        if scenarios.setdefault(name, scenario) != scenario:
            raise EvrmError(f"two different scenarios are named {name}; rename one file")
    return scenarios


@dataclass(frozen=True)
class _Planner:
    policies: Sequence[str]
    rounds: int | None
    runs: Sequence[Run]
    scratch: Path
    options: Options
    stop: Interruption

    def plans(self, scenarios: dict[str, AnyScenario]) -> Iterator[_Plan]:
        if self.options.mixes and not any(isinstance(s, MixScenario) for s in scenarios.values()):
            raise EvrmError("--mix needs a scenario that draws mixes; name one, such as mixes")
        for name, scenario in scenarios.items():
            if isinstance(scenario, Scenario):
                yield self._tenants(name, scenario)
            elif isinstance(scenario, StackScenario):
                yield self._stack(name, scenario)
            elif isinstance(scenario, TargetScenario):
                yield self._target(name, scenario)
            else:
                yield from self._mixes(name, scenario)

    def _tenants(self, name: str, scenario: Scenario) -> _Plan:
        contenders, options, stop = self._contenders(scenario), self.options, self.stop
        prefix, folder = self._place()
        stage = (Guests if scenario.guests else Containers)(scenario, prefix, folder, options, stop)
        tools = list(dict.fromkeys(map(stage.tool, scenario.jobs)))
        setting = self._setting(name, scenario, scenario.metric, tools)

        def measure(contender: Contender, number: int, logs: Path) -> Measures:
            return Trial(scenario, contender, stage, prefix, options, number, logs, stop).run()

        return _Plan(setting, stage, measure, self._missing(setting, contenders, scenario.rounds))

    def _stack(self, name: str, scenario: StackScenario) -> _Plan:
        contenders = self._contenders(scenario)
        stage = StackStage(scenario, self._place()[0], self.options, self.stop)
        setting = self._setting(name, scenario, "memory_bytes", [describe_swap()])
        return _Plan(setting, stage, stage.run, self._missing(setting, contenders, scenario.rounds))

    def _target(self, name: str, scenario: TargetScenario) -> _Plan:
        contenders = self._contenders(scenario)
        earlier = [run for run in self.runs if run.setting.scenario == name]
        stage = TargetStage(scenario, *self._place(), self.options, self.stop, earlier)
        setting = self._setting(name, scenario, "attainment", stage.tools)
        return _Plan(setting, stage, stage.run, self._missing(setting, contenders, scenario.rounds))

    def _setting(
        self, name: str, scenario: AnyScenario, metric: Metric, tools: list[str]
    ) -> Setting:
        return Setting(
            scenario=name,
            about=scenario.about,
            metric=metric,
            workload=_workload(scenario),
            scale=self.options.scale,
            tools=tools,
            host=_describe_host(),
        )

    def _mixes(self, name: str, scenario: MixScenario) -> Iterator[_Plan]:
        # Every figure is a ratio to the owners' settings, so they are always run.
        contenders, count = self._contenders(scenario, OWNER), scenario.mixes.count
        for number in dict.fromkeys(self.options.mixes or range(1, count + 1)):
            if not 1 <= number <= count:
                raise EvrmError(f"{name} has no mix {number}; give --mix from 1 to {count}")
            mix = draw_mix(scenario.mixes, number, len(os.sched_getaffinity(0)), self.options.scale)
            stage = MixStage(mix, *self._place(), self.options, self.stop)
            drawn = [member.model_dump_json() for member in mix.members]
            setting = Setting(
                scenario=f"{name}/{number}",
                about=scenario.about,
                metric="time_ratio",
                workload=digest(" ".join([*drawn, *scenario.settings]).encode()),
                scale=self.options.scale,
                tools=[
                    f"mixes of seed {scenario.mixes.seed}, measured for {mix.window_s:g} s"
                    f" after {mix.settle_s:g} s"
                ],
                host=_describe_host(),
                mix=number,
            )
            # An odd number of rounds puts one policy first more often, so that is shared out too.
            order = contenders[::-1] if number // 2 % 2 else contenders
            yield _Plan(setting, stage, stage.run, self._missing(setting, order, scenario.rounds))

    def _contenders(self, scenario: AnyScenario, *always: str) -> list[Contender]:
        texts = (*always, *(self.policies or scenario.policies))
        parsed = [parse_contender(text, scenario, self.options.model) for text in texts]
        return list({contender.label: contender for contender in parsed}.values())

    def _place(self) -> tuple[str, Path]:
        """A prefix for names, and a folder."""
        token = secrets.token_hex(4)
        (folder := self.scratch / token).mkdir()
        return f"evrm-bench-{token}", folder

    def _missing(
        self, setting: Setting, contenders: Sequence[Contender], rounds: int
    ) -> list[tuple[int, Contender]]:
        done = {(r.round, r.policy) for r in self.runs if r.setting.scenario == setting.scenario}
        planned = interleaved(contenders, self.rounds or rounds)
        return [(n, contender) for n, contender in planned if (n, contender.label) not in done]


def _run(
    plan: _Plan, contender: Contender, number: int, model: str | None, out: Path, stop: Interruption
) -> Run:
    stop.wait(0)
    started_unix_s, logs = time.time(), run_name(plan.setting.scenario, contender.label, number)
    measures = plan.measure(contender, number, out / "logs" / logs)
    return Run(
        **dict(measures),
        setting=plan.setting,
        policy=contender.label,
        model=model,
        round=number,
        started_unix_s=started_unix_s,
        wall_s=time.time() - started_unix_s,
    )


def _workload(scenario: AnyScenario) -> str:
    return digest(scenario.model_dump_json(exclude={"policies", "about"}).encode())


def _takes_the_model(label: str) -> bool:
    return policy_name(label) == "ddpg" and "model=" not in label


def _model_digest(label: str, options: Options) -> str | None:
    path = file_of(label.split()[0], options.model)
    try:
        return digest(path.read_bytes()) if path else None
    except OSError as error:
        raise EvrmError(f"cannot read {path}: {error.strerror}; check --model") from None


def _expected_s(runs: Sequence[Run], setting: Setting, contender: Contender) -> float:
    alike = [run for run in runs if run.setting.family == setting.family]
    same = [run for run in alike if run.policy == contender.label]
    return (same or alike)[-1].wall_s if alike else 0.0


def _describe_host() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = found[1] if found else platform.machine()
    memory = show("memory", host.memory_bytes()[0])
    return f"{os.cpu_count()} CPUs ({processor}), {memory}, Linux {platform.release()}"


def _say(text: str, end: str = "\n") -> None:
    print(printable(text), end=end, file=sys.stderr, flush=True)
