"""`evrm explain`."""

import contextlib
import time
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from evrm.cli.common import (
    ConfigOption,
    Format,
    FormatOption,
    StateDirOption,
    find_state_dir,
    print_json,
)
from evrm.core.errors import EvrmError
from evrm.core.resources import COMMON, show, show_ceiling
from evrm.core.units import printable
from evrm.views.moments import parse_moment, show_moment, show_span

Json = dict[str, Any]
_RECENT_S = 5


def explain(
    name: Annotated[str, typer.Argument(metavar="NAME", help="As `evrm status` shows it.")],
    at: Annotated[
        str | None, typer.Option(metavar="TIME", help="An earlier time. By default, now.")
    ] = None,
    state_dir: StateDirOption = None,
    config: ConfigOption = None,
    format: FormatOption = Format.table,
) -> None:
    """Show why an instance has its share and ceiling.

    What was seen, what the policy proposed, what refinement made of it, and what the engine
    confirmed. It reads the recording, so it needs no running daemon.

    \b
    evrm explain web
    evrm explain web --at 10m
    evrm explain web --at '2025-01-31 14:05'
    """
    from evrm.daemon.control import NotRunningError, ask
    from evrm.telemetry import store
    from evrm.telemetry.recording import NoRecordingError, Recording
    from evrm.views import explanation

    folder, name, now_s = find_state_dir(state_dir, config), printable(name), time.time()
    at_s = now_s if at is None else parse_moment(at, "--at", now_s)
    at_s += 0.999 * at_s.is_integer()  # a time given to the second means all of that second
    if at_s > now_s + _RECENT_S:
        raise EvrmError(f"--at: {show_moment(at_s)} is in the future; give an earlier time")
    described = None
    if at is None:
        with contextlib.suppress(NotRunningError):
            status = ask(folder, "status")
            described = explanation.from_status(status, name)
            for refused in status["refused"]:
                if not described and printable(refused["name"]) == name:
                    raise EvrmError(f"{name} is not managed: {refused['reason']}")
    try:
        recording = Recording(folder / store.FOLDER)
    except NoRecordingError:
        if not described:
            raise
    else:
        described = described or explanation.from_recording(recording, name, at_s)
        explanation.add_events(described, recording)
    if format is Format.json:
        print_json(described)
    else:
        print(*map(printable, _lines(described, at_s)), sep="\n")


def _lines(described: Json, at_s: float) -> Iterator[str]:
    yield "{name}: {backend}, class {class}, policy {policy}".format_map(described)
    yield f"at {show_moment(described['time'])}"
    if (gap_s := at_s - described["time"]) > _RECENT_S:
        yield f"This is its last record, {show_span(gap_s)} before the time asked for."
    if described["dry_run"]:
        yield "Dry run: these are the changes that EVRM would have made."
    for resource in COMMON:
        if described[resource]["managed"]:
            yield ""
            yield from _resource(resource, described[resource], described["time"])
    yield ""
    for resource in COMMON:
        if not (figures := described[resource])["managed"]:
            why = figures["reason"] or "left alone"
            ceiling = figures["ceiling"]
            cap = "" if ceiling is None else f", ceiling {show(resource, ceiling)}"
            yield f"{resource:<8} use {show(resource, figures['usage'])}{cap}; {why}"
    faults = [described["fault"]] if described["fault"] else []
    others = [text for text in described["warnings"] if not any(map(text.endswith, faults))]
    for label, texts in (("fault", faults), ("note", described["notes"]), ("warning", others)):
        yield from (f"{label}: {text}" for text in texts)


def _resource(name: str, figures: Json, now_s: float) -> Iterator[str]:
    ceiling, owners = (show_ceiling(name, figures[key]) for key in ("ceiling", "owner_limit"))
    yield (
        f"{name:<8} share {show(name, figures['share'])}, ceiling {ceiling}"
        f" (owner's limit {owners}, pool {show(name, figures['pool'])})"
    )
    yield f"  seen      {_seen(name, figures)}"
    yield f"  proposed  {show(name, figures['proposed'])}"
    if weight := figures.get("weight"):
        yield f"  weight    {weight['times_owners']:.3g} times its owner's: {weight['reason']}"
    if "confirmed" in figures:
        yield f"  engine    reports a limit of {show_ceiling(name, figures['confirmed'])}"
    if not figures["changes"]:
        yield f"  reason    {figures['reason'] or 'no recorded change led to this'}"
    for change in figures["changes"]:
        age_s = now_s - change["time"]
        when = f"{show_span(age_s)} earlier" if age_s > 0.05 else "at this tick"
        verb = "would have changed" if change["dry_run"] else "changed"
        yield f"  {verb} {when} ({show_moment(change['time'], '%H:%M:%S')})"
        yield f"    seen      {_seen(name, change)}"
        yield f"    proposed  {show(name, change['proposed'])} by {change['by']}"
        for key in ("share", "ceiling"):
            before, after = (show_ceiling(name, value) for value in change[key])
            moved = change[key][0] != change[key][1]
            yield f"    {key:<9} " + (f"{before} -> {after}" if moved else f"stays {after}")
            for why, value in change[f"{key}_steps"]:
                if why != "rounded":
                    yield f"{'':<14}{show_ceiling(name, value):<8} {why}"
        if "engine" in change:
            yield f"    engine    {_answer(name, change['engine'], change['time'])}"


def _answer(name: str, answer: Json, changed_s: float) -> str:
    if "limit" not in answer:
        waiting = answer["outcome"] == "pending"
        return "has confirmed nothing new" if waiting else "had not answered by the next change"
    limit, delay = show_ceiling(name, answer["limit"]), show_span(answer["time"] - changed_s)
    if answer["outcome"] == "confirmed":
        return f"confirmed {limit} within {delay}"
    return f"reported {limit} after {delay}" + (f": {answer['fault']}" if answer["fault"] else "")


def _seen(name: str, figures: Json) -> str:
    pressure = f", pressure {figures['pressure']:.0%}" if figures["pressure"] >= 0.005 else ""
    return f"use {show(name, figures['usage'])}{pressure}"
