"""Latency targets in words, from a daemon's status or from a recording's events."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from evrm.core.resources import show
from evrm.core.units import show_latency
from evrm.views.moments import show_span

Json = dict[str, Any]
_MOST_REASONS = 3


def show_target(latency: Mapping[str, Any]) -> str:
    return f"p{100 * latency['quantile']:g} under {show_latency(latency['target_s'])}"


def show_state(latency: Mapping[str, Any]) -> str:
    verdict = {True: "met", False: "missed", None: "unknown"}[latency["met"]]
    text = f"{show_target(latency)}: {verdict}"
    if latency["seen_s"] is not None:
        text += f" at {show_latency(latency['seen_s'])}"
    if latency["attainment"] is not None:
        text += f"; met {latency['attainment']:.1%} of the time"
    return text + (f"; {latency['reason']}" if latency["reason"] else "")


def show_squeezed(latency: Mapping[str, Any]) -> Iterator[str]:
    for name, ceilings in latency["squeezed"].items():
        yield f"{name} is squeezed to " + ", ".join(
            f"{resource} {show(resource, amount)}" for resource, amount in ceilings.items()
        )


def squeezed_for(name: str, latencies: Mapping[str, Mapping[str, Any] | None]) -> list[str]:
    """Those for whose targets `name` is squeezed."""
    return [who for who, latency in latencies.items() if latency and name in latency["squeezed"]]


def total_targets(events: Iterable[Json]) -> list[Json]:
    """One entry for each instance and target that a recording's `latency` events name."""
    totals: dict[object, Json] = {}
    for event in events:
        keys = {key: event[key] for key in ("instance", "backend", "target_s", "quantile")}
        blank = {"met_s": 0.0, "missed_s": 0.0, "unknown_s": 0.0, "reasons": {}, "squeezed_s": {}}
        total = totals.setdefault(tuple(keys.values()), keys | blank)
        for_s = event["for_s"]
        total[{True: "met_s", False: "missed_s", None: "unknown_s"}[event["met"]]] += for_s
        if reason := event["reason"]:
            total["reasons"][reason] = total["reasons"].get(reason, 0) + for_s
        for name, ceilings in event["squeezed"].items():
            by_resource = total["squeezed_s"].setdefault(name, {})
            by_resource.update({each: by_resource.get(each, 0) + for_s for each in ceilings})
    for total in totals.values():
        known_s = total["met_s"] + total["missed_s"]
        total["attainment"] = total["met_s"] / known_s if known_s else None
    return list(totals.values())


def show_total(total: Json) -> Iterator[str]:
    """The lines of a report for one of `total_targets`."""
    known = total["attainment"] is not None
    text = f"met {total['attainment']:.1%} of the time" if known else "never known"
    unknown = f", and unknown for {show_span(total['unknown_s'])}" * (
        known and total["unknown_s"] > 0
    )
    yield f"{total['instance']}, {show_target(total)}: {text}{unknown}"
    for reason, for_s in sorted(total["reasons"].items(), key=lambda pair: -pair[1])[
        :_MOST_REASONS
    ]:
        if for_s >= 1:
            yield f"for {show_span(for_s)}: {reason}"
    for name, times_s in total["squeezed_s"].items():
        yield f"{name} was squeezed: " + ", ".join(
            f"{resource} for {show_span(for_s)}" for resource, for_s in times_s.items()
        )
