"""`evrm traces`: a summary of what a trace file or folder holds."""

from collections import defaultdict
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from evrm.cli.common import Format, FormatOption, print_json, print_table
from evrm.core.resources import show
from evrm.core.units import printable

if TYPE_CHECKING:
    from evrm_envs.traces import Trace


class Decimal(StrEnum):
    POINT = "point"
    COMMA = "comma"


class DateOrder(StrEnum):
    DAY_FIRST = "day-first"
    MONTH_FIRST = "month-first"


class TimeUnit(StrEnum):
    S = "s"
    MS = "ms"
    US = "us"
    NS = "ns"
    DAYS = "days"


# Every command that reads traces takes these, since the readers' errors point to them.
DecimalOption = Annotated[
    Decimal | None, typer.Option(help="The decimal mark, if 1,234 could mean two things.")
]
DateOrderOption = Annotated[
    DateOrder | None, typer.Option(help="How to read a date such as 01/02/2025.")
]
TimeUnitOption = Annotated[
    TimeUnit | None, typer.Option(help="The unit of numeric times; days is a spreadsheet's date.")
]
RequestCpuOption = Annotated[
    float, typer.Option(help="CPU milliseconds a request, for files of request rates.")
]


def load_traces(
    path: Path,
    decimal: Decimal | None = None,
    date_order: DateOrder | None = None,
    time_unit: TimeUnit | None = None,
    request_cpu_ms: float = 10.0,
) -> "list[Trace]":
    """Read traces with the command line's options, and report skipped files on stderr."""
    from evrm_envs.traces import TraceOptions, read_traces

    options = TraceOptions(
        decimal=decimal.value if decimal else None,
        date_order=date_order.value if date_order else None,
        time_unit=time_unit.value if time_unit else None,
        request_cpu_ms=request_cpu_ms,
    )
    return read_traces(
        path, options, on_skip=lambda reason: typer.echo(printable(reason), err=True)
    )


def traces(
    path: Annotated[Path, typer.Argument(help="A trace file or a folder of them, gzipped or not.")],
    decimal: DecimalOption = None,
    date_order: DateOrderOption = None,
    time_unit: TimeUnitOption = None,
    request_cpu_ms: RequestCpuOption = 10.0,
    format: FormatOption = Format.table,
) -> None:
    """Summarise usage traces, and say what was assumed in reading them.

    Reads EVRM's recordings, Bitbrains, Materna, Nezha, docker stats, request rates, and plain CSV
    with the columns time, instance and any of cpu (cores), memory (bytes), net_in and net_out
    (bytes a second). Limits, unpacked: 256 MiB a file and 2 GiB in all.

    Example: evrm traces usage.csv --date-order day-first
    """
    found = load_traces(path, decimal, date_order, time_unit, request_cpu_ms)
    summaries = [_summary(trace) for trace in found]
    if format is Format.json:
        print_json({"instances": summaries})
        return
    rows = []
    for trace, summary in zip(found, summaries, strict=True):
        lead = [trace.name, f"{summary['samples']} x {trace.step_s:g} s"]
        for resource in trace.usage:
            mean, peak = (show(resource, summary[resource][key]) for key in ("mean", "max"))
            rows.append([*lead, resource, mean, peak, str(summary[resource]["unknown"])])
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
