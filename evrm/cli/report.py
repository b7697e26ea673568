"""`evrm report`."""

import math
import os
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

from evrm.cli.common import Format, FormatOption, print_json, print_table
from evrm.cli.host import ConfigOption, StateDirOption, find_state_dir
from evrm.cli.progress import progress
from evrm.core.errors import EvrmError
from evrm.core.resources import show
from evrm.core.units import printable
from evrm.views.moments import parse_moment, show_span

_PAGE = Path("evrm-report.html")
_COLUMNS = {
    "mean": "mean",
    "peak": "max",
    "owner's limit": "owner_limit",
    "suggested": "suggested_limit",
}


def report(
    recording: Annotated[
        Path | None,
        typer.Argument(metavar="[DIR]", help="A recording. By default, the state folder's."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help=f"The page. By default, {_PAGE}."),
    ] = None,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="By default, from the first record.")
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="TIME", help="By default, to the last.")
    ] = None,
    match: Annotated[str, typer.Option(metavar="GLOB", help="Only these instances.")] = "*",
    state_dir: StateDirOption = None,
    config: ConfigOption = None,
    format: FormatOption = Format.table,
) -> None:
    """Turn a recording into an HTML page, with right-sized limits.

    The page shows waste, starvation and what EVRM did, or in a dry run would have done. With
    --format json, a page is written only if --output asks for one.

    \b
    evrm run --dry-run --manage '*' --duration 1h && evrm report
    evrm report --since 24h --match 'web-*' -o web.html
    """
    from evrm.telemetry.recording import Recording
    from evrm.telemetry.store import FOLDER
    from evrm.views.latency import show_total
    from evrm.views.memory import show_kills
    from evrm.views.report import figures_of, to_json
    from evrm.views.report_page import to_html
    from evrm.views.summary import summarise

    since_s = parse_moment(since, "--since", time.time()) if since else -math.inf
    until_s = parse_moment(until, "--until", time.time()) if until else math.inf
    if since_s > until_s:
        raise EvrmError("--since is later than --until; swap them")
    if recording and os.path.isfile(recording):  # noqa: PTH113 (this one never raises)
        raise EvrmError(f"{recording} is a file; give the folder that holds the recording")
    folder = recording or find_state_dir(state_dir, config) / FOLDER
    if recording and os.path.isdir(recording / FOLDER):  # noqa: PTH112 (this one never raises)
        folder = recording / FOLDER
    with progress() as tell:
        summary = summarise(Recording(folder), since_s, until_s, match, tell)
    output = output or (_PAGE if format is Format.table else None)
    if output:
        try:
            tempfile.gettempdir()
        except FileNotFoundError:  # a read-only container; matplotlib needs some folder to start
            tempfile.tempdir = str(output.parent)
        try:
            output.write_text(to_html(summary), encoding="utf-8")
        except OSError as error:
            reason = error.strerror or "no folder can be written to"
            raise EvrmError(f"cannot write {output}: {reason}; check --output") from None
    if format is Format.json:
        print_json(to_json(summary))
        return
    rows = []
    for instance in summary.instances:
        for at, resource in enumerate(instance.in_use):
            figures = figures_of(instance, resource)
            amounts = (show(resource, figures[key]) for key in _COLUMNS.values())
            rows.append(["" if at else instance.name, resource, *amounts])
    print_table(("instance", "resource", *_COLUMNS), rows)
    print()
    for total in summary.targets:
        print("latency of " + "\n  ".join(map(printable, show_total(total))))
    for kills in summary.kills:
        print(printable(f"warning: {kills['instance']} had {show_kills(kills)}"))
    for name in summary.damaged:
        print(f"note: damaged lines in {name} are left out")
    print(printable(f"wrote {output}, from {show_span(summary.span_s)} of records"))
