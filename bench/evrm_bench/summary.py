"""Medians, intervals and ratios over the good runs of each policy."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from evrm.core.resources import show
from evrm_bench.contender import takeovers
from evrm_bench.mixes.verdict import summarise_mixes
from evrm_bench.results import Run, outcomes
from evrm_bench.scenario import STATIC, UNLIMITED
from evrm_bench.stack.summary import summarise_stack
from evrm_bench.statistics import spread
from evrm_bench.targets.summary import summarise_target

Summary = dict[str, Any]
# A metric's heading, and what its values are multiplied by to be shown.
METRICS = {"seconds": ("time, s", 1), "p99_s": ("p99, ms", 1000), "short_s": ("short, s", 1)}


def by_scenario(runs: Sequence[Run]) -> dict[str, dict[str, list[Run]]]:
    grouped: dict[str, dict[str, list[Run]]] = {}
    for run in runs:
        grouped.setdefault(run.setting.scenario, {}).setdefault(run.policy, []).append(run)
    return grouped


def summarise(runs: Sequence[Run]) -> Summary:
    scenarios, stacks, targets = [], [], []
    for policies in by_scenario([run for run in runs if not run.setting.mix]).values():
        setting = next(iter(policies.values()))[0].setting
        if setting.of_stack:
            stacks.append(summarise_stack(policies))
            continue
        if setting.of_target:
            targets.append(summarise_target(policies))
            continue
        first = {STATIC: 0, UNLIMITED: 1}
        order = sorted(policies, key=lambda name: (first.get(name, 2), name[:4] == "ddpg", name))
        rows = [_policy_summary(name, policies, setting.metric) for name in order]
        rivalry = {"cpu_vs_captain_at_same_p99": at_same_p99(rows, "captain")}
        scenarios.append(setting.model_dump(exclude={"mix"}) | {"policies": rows} | rivalry)
    mixes = summarise_mixes([run for run in runs if run.setting.mix])
    return {
        "version": 1,
        "scenarios": scenarios,
        "mixes": mixes,
        "stacks": stacks,
        "targets": targets,
    }


def _policy_summary(name: str, policies: dict[str, list[Run]], metric: str) -> Summary:
    runs = policies[name]

    def ratio_to(other: str) -> dict[str, float] | None:
        """Round by round, since the runs of a round are neighbours in time."""
        base = {run.round: run.figures.get(metric) for run in policies.get(other, ())}
        good = (run for run in runs if metric in run.figures)
        return spread([run.figures[metric] / b for run in good if (b := base.get(run.round))])

    keys = dict.fromkeys(key for run in runs for key in run.figures)
    return {
        "policy": name,
        **outcomes(runs),
        "vs_static": ratio_to(STATIC),
        "vs_unlimited": ratio_to(UNLIMITED),
        "figures": {k: spread([r.figures[k] for r in runs if k in r.figures]) for k in keys},
    }


def at_same_p99(rows: Sequence[Summary], rule: str) -> dict[str, float | None]:
    """Each ddpg row's reserved CPU over the rule's, where several settings of the rule were run.

    The rule's curve joins those of its settings that no other beats in both, and is straight in
    the log of p99. None where the curve does not reach that p99: nothing is extrapolated.
    """

    def points(policy: str) -> dict[str, tuple[float, float]]:
        return {
            row["policy"]: (math.log(figures["p99_s"]["median"]), figures["cpu_share"]["median"])
            for row in rows
            if row["policy"].startswith(policy)
            and {"p99_s", "cpu_share"} <= (figures := row["figures"]).keys()
        }

    if len(tried := sorted(points(rule).values())) < 2:
        return {}
    best = [point for n, point in enumerate(tried) if all(point[1] < p[1] for p in tried[:n])]
    return {
        name: cores / float(np.interp(level, *np.array(best).T))
        if tried[0][0] <= level <= tried[-1][0]
        else None
        for name, (level, cores) in points("ddpg").items()
    }


def _rounded(value: float) -> str:
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _cell(figure: dict[str, float] | None, text: Callable[[float], str], ends: bool = False) -> str:
    if figure is None:
        return "-"
    interval = f" ({text(figure['low'])}-{text(figure['high'])})"
    return text(figure["median"]) + interval * (ends and figure["low"] < figure["high"])


def table_of(scenario: Summary) -> tuple[list[str], list[list[str]]]:
    """CPU and memory are what was reserved: shares, summed over tenants and averaged over time."""
    heading, factor = METRICS[scenario["metric"]]
    rows = [
        [
            row["policy"],
            f"{row['good_runs']}/{row['runs']}",
            _cell(
                row["figures"].get(scenario["metric"]), lambda v: _rounded(v * factor), ends=True
            ),
            _cell(row["vs_static"], _rounded),
            _cell(row["figures"].get("cpu_share"), partial(show, "cpu")),
            _cell(row["figures"].get("memory_share"), partial(show, "memory")),
            f"{row['oom_kills']}",
            f"{row['failed_requests']}",
        ]
        for row in scenario["policies"]
    ]
    return ["policy", "good", heading, "/static", "cpu", "memory", "OOM", "failed"], rows


def notes_of(scenario: Summary) -> list[str]:
    notes = [f"ran: {tool}" for tool in scenario["tools"]]
    if scenario["scale"] != 1:
        notes.append(f"scaled by {scenario['scale']:g}")
    for row in scenario["policies"]:
        notes += [f"{row['policy']} failed: {problem}" for problem in row["problems"]]
        others = takeovers(row["policy"], row["decided_by"])
        notes += [f"{row['policy']}: {other} took over at times" for other in others]
    for name, ratio in scenario["cpu_vs_captain_at_same_p99"].items():
        if ratio is None:
            notes.append(f"{name}: its p99 is outside the range that captain's settings cover")
        else:
            notes.append(f"{name} reserves {ratio:.2f} of captain's CPU at the same p99")
    return notes


def describe_run(run: Run) -> str:
    if run.problem:
        return f"failed: {run.problem}"
    if run.members:
        return f"{sum(each.cores for each in run.members):.2f} cores used"
    if run.setting.of_stack:
        start, window = (show("memory", run.figures[k]) for k in ("start_bytes", "memory_bytes"))
        return f"{window} occupied, from {start}"
    if run.setting.of_target:
        return f"met in {run.figures['windows_met']:.0f} of {run.figures['windows']:.0f} windows"
    heading, factor = METRICS[run.setting.metric]
    name, _, unit = heading.partition(", ")
    return f"{name} {_rounded(run.figures[run.setting.metric] * factor)} {unit}"
