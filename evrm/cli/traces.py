"""`evrm traces`: a summary of what a trace file or folder holds."""

from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from evrm.cli import history
from evrm.cli.common import Format, FormatOption, print_json, print_table
from evrm.core.resources import show
from evrm.core.units import printable

if TYPE_CHECKING:
    from evrm_envs.traces import Trace


def traces(
    path: Annotated[
        Path | None, typer.Argument(help="A trace file or a folder of them, gzipped or not.")
    ] = None,
    decimal: history.DecimalOption = None,
    date_order: history.DateOrderOption = None,
    time_unit: history.TimeUnitOption = None,
    request_cpu_ms: history.RequestCpuOption = 10.0,
    resource: history.ResourceOption = None,
    step: history.StepOption = None,
    prometheus: history.PrometheusOption = None,
    since: history.SinceOption = None,
    until: history.UntilOption = None,
    selector: history.SelectorOption = "",
    token_file: history.TokenFileOption = None,
    format: FormatOption = Format.table,
) -> None:
    """Summarise usage traces, and say what was assumed in reading them.

    Reads a Prometheus server, exports of it or of Grafana, docker stats, EVRM's recordings,
    Bitbrains, Materna, Nezha, request rates, and plain CSV with the columns time, instance and any
    of cpu (cores), memory (bytes), net_in and net_out (bytes a second).
    Limits, unpacked: 256 MiB a file and 2 GiB in all.

    Example: evrm traces usage.csv --date-order day-first
    """
    source = history.Source(
        path,
        decimal,
        date_order,
        time_unit,
        request_cpu_ms,
        resource,
        step,
        prometheus,
        since,
        until,
        selector,
        token_file,
    )
    if not source:
        raise typer.BadParameter("name a file or a folder, or pass --prometheus", param_hint="PATH")
    found = source.load()
    summaries = [_summary(trace) for trace in found]
    if format is Format.json:
        print_json({"instances": summaries})
        return
    rows = []
    for trace, summary in zip(found, summaries, strict=True):
        lead = [trace.name, f"{summary['samples']} x {trace.step_s:g} s"]
        for name in trace.usage:
            mean, peak = (show(name, summary[name][key]) for key in ("mean", "max"))
            rows.append([*lead, name, mean, peak, str(summary[name]["unknown"])])
            lead = ["", ""]
    print_table(["INSTANCE", "SAMPLES", "RESOURCE", "MEAN", "MAX", "UNKNOWN"], rows)
    _print_notes(found)


def _summary(trace: "Trace") -> dict[str, Any]:
    import numpy as np

    summary: dict[str, Any] = {
        "name": trace.name,
        "format": trace.format,
        "samples": trace.time_s.size,
        "start_s": float(trace.time_s[0]),
        "end_s": float(trace.time_s[-1]),
        "step_s": trace.step_s,
        "longest_step_s": float(np.diff(trace.time_s).max(initial=0)),
    }
    for resource, values in trace.usage.items():
        summary[resource] = {
            "mean": float(np.nanmean(values)),
            "max": float(np.nanmax(values)),
            "unknown": int(np.isnan(values).sum()),
        }
    return summary | {"notes": list(trace.notes)}


def _print_notes(found: "list[Trace]") -> None:
    """Each note once, with the instances that it concerns."""
    names_by_note = defaultdict(list)
    for trace in found:
        for note in (f"read as {trace.format}", *trace.notes):
            names_by_note[note].append(trace.name)
    typer.echo()
    for note, names in names_by_note.items():
        if len(names) == len(found):
            typer.echo(printable(f"Note: {note}"))
        else:
            others = f" and {len(names) - 1} more" if len(names) > 1 else ""
            typer.echo(printable(f"Note on {names[0]}{others}: {note}"))
