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
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from evrm.bench.containers import Containers
from evrm.bench.guests import Guests
from evrm.bench.results import (
    Run,
    Setting,
    check_comparable,
    digest,
    load_runs,
    run_name,
    save_run,
)
from evrm.bench.scenario import Contender, Scenario, load_scenario, parse_contender
from evrm.bench.stage import Interruption, Options
from evrm.bench.summary import describe_run
from evrm.bench.trial import Trial
from evrm.calculator.model import SHIPPED_MODEL
from evrm.errors import EvrmError
from evrm.monitor import host
from evrm.units import printable, show


@dataclass(frozen=True)
class _Plan:
    scenario: Scenario
    setting: Setting
    prefix: str
    stage: Containers | Guests
    missing: list[tuple[int, Contender]]


def interleaved(contenders: Sequence[Contender], rounds: int) -> list[tuple[int, Contender]]:
    """Every policy once a round, each round starting one further on, so that drift hits all."""
    count = len(contenders)
    return [(n + 1, contenders[(n + i) % count]) for n in range(rounds) for i in range(count)]


def run_session(
    names: Sequence[str],
    policies: Sequence[str],
    rounds: int,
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
        plans = [
            _plan(name, scenario, policies, rounds, runs, Path(scratch), options, stop)
            for name, scenario in _scenarios(names).items()
        ]
        model = _model_digest(options)
        for plan in plans:
            learning = any(_learns(contender) for _, contender in plan.missing)
            check_comparable(out, runs, plan.setting, model if learning else None)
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
                        runs.append(_run(plan, contender, number, model, out, options, stop))
                    except BaseException:
                        _say("stopped")
                        raise
                    save_run(out, runs[-1])
                    _say(describe_run(runs[-1]))
                    left -= 1
    return 0


def _scenarios(names: Sequence[str]) -> dict[str, Scenario]:
    scenarios: dict[str, Scenario] = {}
    for name, scenario in map(load_scenario, names):
        if scenarios.setdefault(name, scenario) != scenario:
            raise EvrmError(f"two different scenarios are named {name}; rename one file")
    return scenarios


def _plan(
    name: str,
    scenario: Scenario,
    policies: Sequence[str],
    rounds: int,
    runs: Sequence[Run],
    scratch: Path,
    options: Options,
    stop: Interruption,
) -> _Plan:
    parsed = [parse_contender(t, scenario, options.model) for t in policies or scenario.policies]
    contenders = list({contender.label: contender for contender in parsed}.values())
    token = secrets.token_hex(4)
    (folder := scratch / token).mkdir()
    prefix = f"evrm-bench-{token}"
    stage = (Guests if scenario.guests else Containers)(scenario, prefix, folder, options, stop)
    setting = Setting(
        scenario=name,
        about=scenario.about,
        metric=scenario.metric,
        workload=digest(scenario.model_dump_json(exclude={"policies", "about"}).encode()),
        scale=options.scale,
        tools=list(dict.fromkeys(map(stage.tool, scenario.jobs))),
        host=_describe_host(),
    )
    done = {(run.round, run.policy) for run in runs if run.setting.scenario == name}
    missing = [(n, c) for n, c in interleaved(contenders, rounds) if (n, c.label) not in done]
    return _Plan(scenario, setting, prefix, stage, missing)


def _run(
    plan: _Plan,
    contender: Contender,
    number: int,
    model: str,
    out: Path,
    options: Options,
    stop: Interruption,
) -> Run:
    stop.wait(0)
    started_unix_s, logs = time.time(), run_name(plan.setting.scenario, contender.label, number)
    measures = Trial(
        plan.scenario,
        contender,
        plan.stage,
        plan.prefix,
        options,
        number,
        out / "logs" / logs,
        stop,
    ).run()
    return Run(
        **dict(measures),
        setting=plan.setting,
        policy=contender.label,
        model=model if _learns(contender) else None,
        round=number,
        started_unix_s=started_unix_s,
        wall_s=time.time() - started_unix_s,
    )


def _learns(contender: Contender) -> bool:
    return contender.policy.partition(":")[0] == "ddpg"


def _model_digest(options: Options) -> str:
    path = options.model or SHIPPED_MODEL
    try:
        return digest(path.read_bytes())
    except OSError as error:
        raise EvrmError(f"cannot read {path}: {error.strerror}; check --model") from None


def _expected_s(runs: Sequence[Run], setting: Setting, contender: Contender) -> float:
    alike = [run for run in runs if run.setting.scenario == setting.scenario]
    same = [run for run in alike if run.policy == contender.label]
    return (same or alike)[-1].wall_s if alike else 0.0


def _describe_host() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = found[1] if found else platform.machine()
    memory = show("memory", host.memory_bytes()[0])
    return f"{os.cpu_count()} CPUs ({processor}), {memory}, Linux {platform.release()}"


def _say(text: str, end: str = "\n") -> None:
    print(printable(text), end=end, file=sys.stderr, flush=True)
