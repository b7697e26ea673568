"""Why one instance had what it had at some moment: from the recording, and a daemon's status."""

import difflib
import math
from typing import Any

from evrm.daemon.snapshot import finite
from evrm.errors import EvrmError
from evrm.observe.moments import show_moment
from evrm.observe.recording import Event, Recording, Rows
from evrm.resources import MIB, RESOURCES
from evrm.units import printable

Json = dict[str, Any]

_SEARCHED_PARTS = 24
_FIGURES = ("usage", "pressure", "proposed", "share", "ceiling", "owner_limit", "pool")
_READ_BACK = ("cpu", "memory")


def from_status(status: Json, name: str) -> Json | None:
    """The daemon's present figures for an instance, if it manages one of that name."""
    found = next((i for i in status["instances"] if printable(i["name"]) == name), None)
    if found is None:
        return None
    described = {key: found[key] for key in ("backend", "class", "policy", "fault", "notes")}
    described |= {"name": name, "time": status["time"], "dry_run": status["dry_run"]}
    for resource in RESOURCES:
        now = found[resource]
        described[resource] = {key: now.get(key) for key in (*_FIGURES, "managed", "reason")}
        described[resource] |= {"pool": status["pool"][resource], "changes": []}
        if resource in _READ_BACK:
            described[resource]["confirmed"] = now["confirmed"]
    return described | {"warnings": status["warnings"]}


def from_recording(recording: Recording, name: str, at_s: float) -> Json:
    """The last figures at or before `at_s`."""
    for stamp in reversed(recording.covering(until_s=at_s)):
        if found := list(recording.rows(stamp, until_s=at_s, name=name)):
            return _described(max(found, key=lambda rows: rows.time_s[-1]))
    for stamp in recording.covering(since_s=at_s):
        for rows in recording.rows(stamp, name=name):
            raise EvrmError(
                f"the recording of {name} begins at {show_moment(rows.time_s[0])};"
                " give --at a later time"
            )
    names = {rows.name for rows in recording.rows(recording.stamps[-1], tail_bytes=MIB)}
    close = difflib.get_close_matches(name, names, 1)
    advice = f"did you mean {close[0]}?" if close else "`evrm doctor` shows what is opted in"
    raise EvrmError(f"no instance called '{name}' is in the recording; {advice}")


def _described(rows: Rows) -> Json:
    described: Json = {
        "name": rows.name,
        "backend": rows.backend,
        "class": rows.service_class,
        "policy": rows.policy,
        "time": float(rows.time_s[-1]),
        "dry_run": rows.mode == "dry-run",
        "fault": None,
        "notes": [],
        "warnings": [],
    }
    for index, resource in enumerate(RESOURCES):
        figures: Json = {key: finite(float(rows.of(key)[-1, index])) for key in _FIGURES}
        described[resource] = figures | {
            "pool": figures["pool"] or None,
            "managed": bool(rows.of("managed")[-1, index]),
            "reason": None,
            "changes": [],
        }
    return described


def add_events(described: Json, recording: Recording) -> None:
    """Add the changes that set its present share and ceiling, and what the engine said to them."""
    at_s = described["time"] + 0.001  # rows hold the time to the millisecond
    earlier = recording.covering(until_s=at_s)
    # The answer to a change at the very end of a part is in the next one.
    stamps = recording.stamps[: len(earlier) + 1][-_SEARCHED_PARTS:]
    events: list[Event] = []
    for stamp in reversed(stamps):
        events[:0] = recording.events(stamp, described["name"])
        set_ceilings = {e["resource"] for e in events if e["time"] <= at_s and _moves(e, "ceiling")}
        if all(name in set_ceilings for name in RESOURCES if described[name]["managed"]):
            break
    past = [event for event in events if event["time"] <= at_s]
    if "confirmed" not in described["cpu"]:
        _add_state(described, past)
    for resource in RESOURCES:
        figures = described[resource]
        mine = [event for event in reversed(past) if event.get("resource") == resource]
        for key in ("ceiling", "share"):
            last = next((event for event in mine if _moves(event, key)), None)
            # A change that led elsewhere belongs to an earlier run, or was overruled by the owner.
            holds = last and last["dry_run"] == described["dry_run"]
            if last and holds and _same(last[key][1], figures[key]):
                figures["changes"] += [] if last in figures["changes"] else [last]
        figures["changes"].sort(key=lambda change: change["time"])
        for change in figures["changes"]:
            if resource in _READ_BACK and _moves(change, "ceiling") and not change["dry_run"]:
                change["engine"] = _answer(change, events)


def _add_state(described: Json, past: list[Event]) -> None:
    latest = {event["kind"]: event for event in past}
    described["warnings"] = list(latest.get("warnings", {}).get("warnings", {}).values())
    if state := latest.get("state"):
        described |= {"fault": state["fault"], "notes": state["notes"]}
        for resource in RESOURCES:
            described[resource]["reason"] = state["left_alone"].get(resource)
        for resource in _READ_BACK:
            described[resource]["confirmed"] = state["confirmed"][resource]


def _answer(change: Event, events: list[Event]) -> Json:
    """What the engine reported between this change and the next one of that ceiling."""
    resource, position = change["resource"], events.index(change)
    answer: Json = {"outcome": "pending"}
    for index, event in enumerate(events):
        if index > position and event.get("resource") == resource and _moves(event, "ceiling"):
            return answer if answer["outcome"] != "pending" else {"outcome": "superseded"}
        if event["kind"] == "state" and index > position:
            value = event["confirmed"][resource]
            seen = {"time": event["time"], "limit": value, "fault": event["fault"]}
            if _same(value, change["ceiling"][1], 0.01):
                return seen | {"outcome": "confirmed", "fault": None}
            answer = seen | {"outcome": "failed" if event["fault"] else "differs"}
    return answer


def _moves(event: Event, key: str) -> bool:
    return bool(event["kind"] == "change" and event[key][0] != event[key][1])


def _same(one: float | None, other: float | None, part: float = 1e-4) -> bool:
    if one is None or other is None:
        return one is other
    return math.isclose(one, other, rel_tol=part, abs_tol=1e-4)
