"""`evrm report`."""

import os
import tempfile
import textwrap
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from evrm.cli import history
from evrm.cli.common import Format, FormatOption, print_json, print_table
from evrm.cli.host import ConfigOption, StateDirOption, find_state_dir
from evrm.cli.progress import progress
from evrm.core.errors import EvrmError
from evrm.core.resources import CPU, MEMORY, Resource, show
from evrm.core.units import parse_bytes, parse_cores, parse_count, printable
from evrm.views.moments import parse_span, show_names, show_span

if TYPE_CHECKING:
    from evrm.telemetry.recording import Rows
    from evrm.views.advice.findings import Findings
    from evrm.views.summary import Summary
    from evrm_envs.traces import Trace

_PAGE = Path("evrm-report.html")
_COLUMNS = {
    "mean": "mean",
    "peak": "max",
    "owner's limit": "owner_limit",
    "suggested": "suggested_limit",
}
_MOST_SAMPLES = 2**20
_MOST_LISTED, _MOST_HARMS = 20, 5


@history.with_options
def report(
    recording: Annotated[
        Path | None,
        typer.Argument(metavar="[PATH]", help="Any trace. By default, the daemon's recording."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help=f"The page. By default, {_PAGE}."),
    ] = None,
    match: Annotated[str, typer.Option(metavar="GLOB", help="Only these instances.")] = "*",
    host: Annotated[
        str | None, typer.Option(metavar="SIZES", help="Today's host: cpu=8,memory=32GiB.")
    ] = None,
    price: Annotated[
        str | None, typer.Option(metavar="PRICES", help="Of a core and a GiB: cpu=20,memory=3.")
    ] = None,
    source: history.Source = history.NO_SOURCE,
    state_dir: StateDirOption = None,
    config: ConfigOption = None,
    format: FormatOption = Format.table,
) -> None:
    """Say whether EVRM is worth running here, and how small a host will do.

    It also writes an HTML page with who hurts whom and safe fixed limits, and beside it a config
    to run. With --format json, those are written only if --output asks for them.

    \b
    evrm report --prometheus http://localhost:9090 --since 14d
    evrm report stats.log --host cpu=8,memory=32GiB --price cpu=20,memory=3
    evrm run --dry-run --manage '*' --duration 1h && evrm report
    """
    from evrm.config.load import load_config
    from evrm.daemon.policy import load_policy
    from evrm.views.advice.findings import advise
    from evrm.views.report import to_json

    source = source.at(recording)
    sizes = _amounts("--host", host, {CPU: parse_cores, MEMORY: parse_bytes}, "cpu=8,memory=32GiB")
    prices = _amounts("--price", price, {CPU: parse_count, MEMORY: parse_count}, "cpu=20,memory=3")
    settings = load_config(config)
    summary = _summarise(source, match, find_state_dir(state_dir or settings.state_dir))
    summary.resize(sizes)
    summary.classify(settings)
    with progress(quiet_s=2) as tell:
        findings = advise(summary, load_policy(settings)[0], prices, tell)
    output = output or (_PAGE if format is Format.table else None)
    written = _write(summary, findings, output) if output else []
    if format is Format.json:
        print_json(to_json(summary, findings))
    else:
        _print(summary, findings)
        files = " and ".join(map(str, written))
        print(printable(f"wrote {files}, from {show_span(summary.covered_s)} of records"))


def _amounts(
    option: str, text: str | None, parsers: dict[Resource, Callable[[object], float]], example: str
) -> dict[Resource, float]:
    pairs = (item.partition("=") for item in (text.split(",") if text else ()))
    try:
        found = {(r := Resource(key.strip().lower())): parsers[r](value) for key, _, value in pairs}
    except (KeyError, ValueError):
        raise EvrmError(f"{option}: cannot read {text!r:.40}; write it like {example}") from None
    # A bare number of bytes is a forgotten unit.
    if option == "--host" and any(size < r.kind.floor for r, size in found.items()):
        raise EvrmError(f"--host: {text!r:.40} is next to nothing; write it like {example}")
    return found


def _summarise(source: history.Source, match: str, state_dir: Path) -> "Summary":
    from evrm.telemetry import store
    from evrm.telemetry.recording import Recording
    from evrm.views.summarise import summarise

    folder = source.path or state_dir / store.FOLDER
    if source.path and os.path.isdir(folder / store.FOLDER):  # noqa: PTH112 (this one never raises)
        folder /= store.FOLDER
    if not source or (source.path and store.is_recording(folder)):
        with progress() as tell:
            span_s = parse_span(source.since, source.until, time.time())
            return summarise(Recording(folder), *span_s, match, tell)
    return _of_traces(source.load((CPU, MEMORY)), match)


def _of_traces(traces: "list[Trace]", match: str) -> "Summary":
    from evrm.views.summarise import summarise_rows

    start_s, end_s = min(t.time_s[0] for t in traces), max(t.time_s[-1] for t in traces)
    # That of most samples. A sparse instance must not hide the others' bursts.
    samples = Counter[float]()
    for trace in traces:
        samples[trace.step_s] += trace.time_s.size
    step_s = max(samples.most_common(1)[0][0], float(end_s - start_s) / _MOST_SAMPLES)
    for at, trace in enumerate(traces):
        if trace.step_s > 1.5 * step_s:
            traces[at] = trace.on_grid(step_s)
    services = {(trace.name, trace.backend): trace.service for trace in traces}
    hosts = {trace.host: trace.host_size for trace in traces if trace.host}
    noted = history.by_note(traces, lambda trace: trace.notes)
    notes = [f"{names}: {note}" if names else note for note, names in noted.items()]
    summary = summarise_rows(_rows(traces), float(start_s), float(end_s), step_s, services, match)
    summary.hosts, summary.notes = set(hosts), notes
    sized = (r for r in (CPU, MEMORY) if hosts and all(r in size for size in hosts.values()))
    summary.resize({r: sum(size[r] for size in hosts.values()) for r in sized})
    return summary


def _rows(traces: "list[Trace]") -> "Iterator[Rows]":
    """It empties the list, so that no history is held twice."""
    from evrm.telemetry.recording import Rows

    while traces:
        trace = traces.pop()
        yield Rows.of_history(
            trace.name,
            trace.backend,
            trace.time_s,
            usage=trace.usage,
            pressure=trace.pressure,
            owner_limit=trace.limits,
        )


def _write(summary: "Summary", findings: "Findings", page: Path) -> Sequence[Path]:
    from evrm.views.report_page import to_html

    try:
        tempfile.gettempdir()
    except FileNotFoundError:  # a read-only container; matplotlib needs some folder to start
        tempfile.tempdir = str(page.parent)
    try:
        page.write_text(to_html(summary, findings), encoding="utf-8")
        if not page.is_file():  # such as /dev/stdout
            return [page]
        config = page.with_name(f"{page.stem}-suggested.toml")
        config.write_text(findings.config, encoding="utf-8")
    except OSError as error:
        reason = error.strerror or "no folder can be written to"
        raise EvrmError(
            f"cannot write {error.filename or page}: {reason}; check --output"
        ) from None
    return page, config


def _print(summary: "Summary", findings: "Findings") -> None:
    from evrm.views.latency import show_total
    from evrm.views.memory import show_kills
    from evrm.views.report import figures_of
    from evrm.views.rightsize import withheld

    verdict = findings.verdict
    facts = [harm.text for harm in findings.harms[:_MOST_HARMS]]
    facts += [trend.text for trend in findings.trends]
    caveats = " ".join((verdict.basis, *verdict.unknowns()))
    print(verdict.headline, end="\n\n")
    for text in filter(None, (" ".join(verdict.details()), " ".join(facts), caveats)):
        print(textwrap.fill(printable(text), 100, break_on_hyphens=False), end="\n\n")
    rows = []
    for instance in summary.instances[:_MOST_LISTED]:
        for at, resource in enumerate(instance.in_use):
            figures = figures_of(instance, resource)
            amounts = (show(resource, figures[key]) for key in _COLUMNS.values())
            rows.append(["" if at else instance.name, resource, *amounts])
    print_table(("instance", "resource", *_COLUMNS), rows)
    if more := len(summary.instances[_MOST_LISTED:]):
        print(f"and {more} more, which the page has")
    print()
    for why, names in withheld(summary).items():
        print(printable(f"no limits for {show_names(names)}: {why}"))
    for total in summary.targets:
        print("latency of " + "\n  ".join(map(printable, show_total(total))))
    for kills in summary.kills:
        print(printable(f"warning: {kills['instance']} had {show_kills(kills)}"))
    for note in (
        *summary.notes,
        *(f"damaged lines in {name} are left out" for name in summary.damaged),
    ):
        print(printable(f"note: {note}"))
