"""A results folder as one HTML page."""

import json
import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np

from evrm.core.units import show_latency
from evrm.views import pages, plot
from evrm_bench.mixes import tables
from evrm_bench.results import Run
from evrm_bench.stack import tables as stack_tables
from evrm_bench.summary import METRICS, Summary, by_scenario, notes_of, summarise, table_of
from evrm_bench.targets import summary as target_tables

RunsByPolicy = dict[str, list[Run]]
_STYLES: dict[str, plot.Style] = {"use": "area", "share": "line", "ceiling": "dashed"}


def write_report(folder: Path, runs: Sequence[Run]) -> Summary:
    """Write results.json and report.html."""
    summary = summarise(runs)
    (folder / "results.json").write_text(json.dumps(summary, indent=1) + "\n")
    page = pages.render(
        "evrm_bench",
        "bench.html",
        summary=summary,
        tables=tables,
        stack_tables=stack_tables,
        target_tables=target_tables,
        stack_charts=_stack_charts,
        table_of=table_of,
        notes_of=notes_of,
        good_runs=partial(_good_runs, by_scenario(runs)),
        median_run=median_run,
        latency_chart=_latency_chart,
        run_charts=_run_charts,
    )
    (folder / "report.html").write_text(page, "utf-8")
    return summary


def median_run(runs: Sequence[Run]) -> Run:
    return sorted(runs, key=lambda run: run.figures[run.setting.metric])[len(runs) // 2]


def _good_runs(runs: dict[str, RunsByPolicy], scenario: Summary) -> RunsByPolicy:
    names = (row["policy"] for row in scenario["policies"] if row["good_runs"])
    return {name: [r for r in runs[scenario["scenario"]][name] if not r.problem] for name in names}


def _latency_chart(policies: RunsByPolicy) -> plot.Chart:
    (heading, factor), series = METRICS["p99_s"], []
    for (name, runs), colour in zip(policies.items(), cycle(plot.COLOURS)):
        cores = [run.figures.get("cpu_share", math.nan) for run in runs]
        latencies = [run.figures["p99_s"] * factor for run in runs]
        series.append(plot.Series(name, cores, latencies, colour, "points"))
    axes = plot.Axis("cores reserved", low=None), plot.Axis(heading, log=True, low=None)
    return plot.Chart("Every run", series, *axes, height_px=280)


def _stack_charts(run: Run) -> Iterator[plot.Chart]:
    if not (track := run.stack):
        return
    whole = {"occupied": track.host["memory_bytes"], "store": track.host["store_bytes"]}
    resident, swapped = (
        {name: own[key] for name, own in track.services.items()}
        for key in ("memory_bytes", "swap_bytes")
    )
    for title, lines in (("stack", whole), ("resident", resident), ("in swap", swapped)):
        series = [
            plot.Series(name, track.time_s, sizes, colour)
            for (name, sizes), colour in zip(lines.items(), cycle(plot.COLOURS))
        ]
        yield plot.Chart(title, series, plot.Axis("seconds"), plot.amount_axis("memory"))


def _run_charts(run: Run) -> Iterator[plot.Chart]:
    for resource in sorted({name for tracks in run.tracks.values() for name in tracks}):
        series = [
            plot.Series(
                tenant, run.time_s, np.array(getattr(tracks[resource], key), float), colour, style
            )
            for (tenant, tracks), colour in zip(run.tracks.items(), cycle(plot.COLOURS))
            if resource in tracks
            for key, style in _STYLES.items()
        ]
        amounts = (
            plot.Axis(show=show_latency) if resource == "p99_s" else plot.amount_axis(resource)
        )
        yield plot.Chart(resource.removesuffix("_s"), series, plot.Axis("seconds"), amounts)
