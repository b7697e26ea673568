"""A results folder as one HTML page."""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from evrm.core.resources import MIB, show
from evrm.views import plot
from evrm_bench.mixes import tables
from evrm_bench.results import Run
from evrm_bench.summary import METRICS, Summary, by_scenario, notes_of, summarise, table_of

_UNITS = {"cpu": 1.0, "memory": MIB, "net_out": 125_000.0}
_LEGEND = (
    "Figures are medians over the good runs, with a 95% interval (up to eight runs, their range)."
    " Time is summed over jobs. CPU and memory are what was reserved, summed over tenants and"
    " averaged over time. In the charts, areas are use, lines are shares and dashes are ceilings."
)


def write_report(folder: Path, runs: Sequence[Run]) -> Summary:
    """Write results.json and report.html."""
    summary, grouped = summarise(runs), by_scenario(runs)
    body = [f"<p class=soft>{_LEGEND}</p>"] if summary["scenarios"] else []
    for scenario in summary["scenarios"]:
        body += _section(scenario, grouped[scenario["scenario"]])
    for mixes in summary["mixes"]:
        body += _mixes_section(mixes)
    (folder / "results.json").write_text(json.dumps(summary, indent=1) + "\n")
    (folder / "report.html").write_text(plot.page("EVRM benchmarks", body), "utf-8")
    return summary


def _section(scenario: Summary, policies: dict[str, list[Run]]) -> Iterator[str]:
    metric = scenario["metric"]
    heading, factor = METRICS[metric]
    yield f"<h2>{plot.escape(scenario['scenario'])}</h2><p>{plot.escape(scenario['about'])}</p>"
    yield plot.table(*table_of(scenario))
    notes = map(plot.escape, [*notes_of(scenario), f"host: {scenario['host']}"])
    yield f"<p><small>{'<br>'.join(notes)}</small></p>"
    good = {
        row["policy"]: [run for run in policies[row["policy"]] if not run.problem]
        for row in scenario["policies"]
        if row["good_runs"]
    }
    if metric == "p99_s":
        points = [
            plot.Series(
                name,
                [run.figures.get("cpu_share", np.nan) for run in runs],
                [run.figures[metric] * factor for run in runs],
                "points",
            )
            for name, runs in good.items()
        ]
        axes = plot.Axis("cores reserved"), plot.Axis(heading, log=True)
        yield plot.line_chart("Every run", points, *axes, size=(540, 280))
    for name, runs in good.items():
        run = median_run(runs)
        yield f"<h3>{plot.escape(name)} <small>the median run, round {run.round}</small></h3>"
        resources = dict.fromkeys(key for tracks in run.tracks.values() for key in tracks)
        yield plot.grid(_chart(run, key) for key in _UNITS if key in resources)


def _mixes_section(mixes: Summary) -> Iterator[str]:
    yield f"<h2>{plot.escape(tables.title(mixes))}</h2><p>{plot.escape(mixes['about'])}</p>"
    yield plot.table(*tables.verdicts(mixes))
    notes = map(plot.escape, [*tables.notes(mixes), f"host: {mixes['host']}"])
    yield f"<p><small>{'<br>'.join(notes)}</small></p>"
    yield plot.table(*tables.instances(mixes["instances"]), text_columns=3)


def median_run(runs: Sequence[Run]) -> Run:
    return sorted(runs, key=lambda run: run.figures[run.setting.metric])[len(runs) // 2]


def _chart(run: Run, resource: str) -> str:
    series = []
    for index, (tenant, tracks) in enumerate(run.tracks.items()):
        colour, track = plot.COLOURS[index % len(plot.COLOURS)], tracks[resource]
        series += [
            plot.Series(tenant, run.time_s, np.array(track.use, float), "area", colour),
            plot.Series(tenant, run.time_s, np.array(track.share, float), "line", colour),
            plot.Series(tenant, run.time_s, np.array(track.ceiling, float), "dashed", colour),
        ]
    amounts = plot.Axis(show=partial(show, resource), unit=_UNITS[resource])
    return plot.line_chart(resource, series, plot.Axis("seconds", low=0), amounts)
