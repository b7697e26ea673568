"""Each contender's attainment, and what its job got, as figures and as tables."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from evrm.core.resources import show
from evrm.core.units import show_latency
from evrm_bench.contender import policy_name, short_name
from evrm_bench.results import Run, outcomes
from evrm_bench.statistics import spread
from evrm_bench.target_scenario import TargetScenario

Summary = dict[str, Any]
Table = tuple[list[str], list[list[str]]]


def summarise_target(policies: dict[str, list[Run]]) -> Summary:
    setting = next(iter(policies.values()))[0].setting
    place = {name: number for number, name in enumerate(TargetScenario.baselines)}
    order = sorted(policies, key=lambda label: (place.get(policy_name(label), len(place)), label))
    rows = [_policy_summary(policies[label]) for label in order]
    return setting.model_dump(exclude={"mix"}) | {"policies": rows}


def _policy_summary(runs: Sequence[Run]) -> Summary:
    keys = dict.fromkeys(key for run in runs for key in run.figures)
    values = {key: [run.figures[key] for run in runs if key in run.figures] for key in keys}
    return {
        "policy": runs[0].policy,
        **outcomes(runs),
        "totals": {key: int(sum(each)) for key, each in values.items() if "windows" in key},
        "figures": {key: spread(each) for key, each in values.items()},
    }


def table(summary: Summary) -> Table:
    keys = (key for row in summary["policies"] for key in row["totals"])
    phases = dict.fromkeys(key.partition(".")[0] for key in keys if "." in key)
    rows = [_cells(row, phase) for phase in phases for row in summary["policies"]]
    return ["phase", "policy", "windows met", "p99", "job", "cpu", "recovery, s"], rows


def _cells(row: Summary, phase: str) -> list[str]:
    def median(key: str, text: Callable[[float], str]) -> str:
        figure = row["figures"].get(f"{phase}.{key}")
        return text(figure["median"]) if figure else ""

    met, windows = (row["totals"].get(f"{phase}.{key}", 0) for key in ("windows_met", "windows"))
    cores = partial(show, "cpu")
    return [
        phase,
        short_name(row["policy"]),
        f"{met}/{windows}",
        median("p99_s", show_latency) or "-",
        median("job_bytes_s", partial(show, "disk")) or median("job_cores", cores) or "-",
        median("cpu_share", cores) or "-",
        median("recovery_s", "{:.2g}".format) or "-",
    ]


def notes(summary: Summary) -> list[str]:
    rows = summary["policies"]
    lines = ["windows are summed over rounds; the rest are medians, and cpu is the service's quota"]
    if target := next(filter(None, (row["figures"].get("target_s") for row in rows)), None):
        ends = dict.fromkeys(show_latency(target[end]) for end in ("low", "high"))
        lines.append(f"the target for its p99 was {' to '.join(ends)}")
    lines += [f"ran: {tool}" for tool in summary["tools"]]
    if summary["scale"] != 1:
        lines.append(f"scaled by {summary['scale']:g}")
    for row in rows:
        name = short_name(row["policy"])
        lines += [row["policy"]] * (name != row["policy"])
        lines += [f"{name} failed: {problem}" for problem in row["problems"]]
    return lines
