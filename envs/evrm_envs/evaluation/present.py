"""A report as tables and as a page of curves."""

from itertools import cycle

from evrm.views import pages, plot
from evrm_envs.evaluation.figure import Curve, Panel
from evrm_envs.evaluation.report import Report, curve_name

Table = tuple[str, list[str], list[list[str]]]
_LEAST_DRAWN = 1e-4
_DRAWN = ("best rule", "threshold", "vpa", "autopilot", "captain", "static", "oracle")


def text(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)


def _agent_and_rule(of: Report, key: str, at: int, spec: str) -> str:
    return "/".join(text(of[side][key][at], spec) for side in ("agent", "best_rule"))


def tables(found: Report) -> list[Table]:
    """Heading, column headers and rows."""
    made: list[Table] = []
    for pool, resources in found["pools"].items():
        rows = [
            [
                resource,
                f"{slack:.0%}",
                _agent_and_rule(of, "unmet", at, ".2%"),
                text(of["ratios"][at], ".2f"),
                _agent_and_rule(of, "changes_per_hour", at, ".0f"),
                _agent_and_rule(of, "imbalance", at, ".3f"),
                _agent_and_rule(of, "oom_events", at, ".0f") if "oom_events" in of["agent"] else "",
            ]
            for resource, of in resources.items()
            for at, slack in enumerate(found["slacks"])
        ]
        headers = ["resource", "slack", "unmet", "ratio", "changes/h", "imbalance", "OOM"]
        made.append((f"{pool.capitalize()} pool, agent/best rule", headers, rows))
    summary = [
        [
            resource,
            text(ratio, ".2f"),
            " to ".join(text(end, ".2f") for end in found["interval"][resource]),
            *(text(of[resource]["unmet_vs_best_rule"], ".2f") for of in found["pools"].values()),
        ]
        for resource, ratio in found["unmet_vs_best_rule"].items()
    ]
    headers = ["resource", "ratio", "90% interval", *found["pools"]]
    heading = "Unmet demand at equal slack, agent over best rule; under 1 the agent wins"
    made.append((heading, headers, summary))
    if len(found["policies"]) > 1:
        rows = [
            [
                entry["name"],
                resource,
                text(ratio, ".2f"),
                " to ".join(text(end, ".2f") for end in entry["interval"][resource]),
                text(entry["slack"][resource], ".0%") if "slack" in entry else "swept",
            ]
            for entry in found["policies"]
            for resource, ratio in entry["unmet_vs_best_rule"].items()
        ]
        headers = ["policy", "resource", "ratio", "90% interval", "at slack"]
        made.append(("The same for each policy", headers, rows))
    return made


def notes(found: Report) -> list[str]:
    guard = "on" if found["guard"] else "off"
    lines = [
        f"{found['instances']} instances, {found['ticks']} steps of {found['step_s']:g} s, "
        f"{found['rule_settings']} rule settings; lending off, guard {guard}.",
        "A dash is a slack not reached; where only the agent misses it, it has failed.",
    ]
    if left_out := [f"{count} for {name}" for name, count in found["left_out"].items() if count]:
        lines.append(f"Left out, with next to no demand: {', '.join(left_out)}.")
    if found["optima_on_an_edge"]:
        lines.append(f"At the end of a parameter's range: {'; '.join(found['optima_on_an_edge'])}")
    return lines


def panels(found: Report) -> list[list[Panel]]:
    """A row for each resource, and a column for each pool."""
    names = [*_named(found), "best rule", "threshold", "vpa", "oracle"]

    def panel(pool: str, resource: str) -> Panel:
        curves = found["pools"][pool][resource]["curves"]
        drawn = {name: Curve(*curves[name].values()) for name in names}
        title = f"{resource}, {pool} pool"
        return Panel(title, "slack", "unmet demand", drawn, (-0.01, 0.6), _LEAST_DRAWN)

    return [[panel(pool, each) for pool in found["pools"]] for each in found["unmet_vs_best_rule"]]


def _named(found: Report) -> list[str]:
    return [curve_name(entry["name"]) for entry in found["policies"]]


def _chart(resource: str, curves: Report, names: list[str]) -> plot.Chart:
    def series(name: str, colour: str, style: plot.Style = "line") -> plot.Series:
        unmet = [max(part, _LEAST_DRAWN) for part in curves[name]["unmet"]]
        return plot.Series(name, curves[name]["slack"], unmet, colour, style)

    drawn = [
        *map(series, dict.fromkeys([*names, *_DRAWN]), cycle(plot.COLOURS)),
        series("no limits", "#7b3294", "points"),
    ]
    across = plot.Axis("slack", "{:.0%}".format, low=-0.01, high=0.6)
    up = plot.Axis("unmet demand", "{:.2%}".format, log=True, low=0.85 * _LEAST_DRAWN, high=1)
    return plot.Chart(resource, drawn, across, up, height_px=300)


def page(found: Report) -> str:
    charts = [
        [_chart(resource, of["curves"], _named(found)) for resource, of in resources.items()]
        for resources in found["pools"].values()
    ]
    values = {"notes": notes(found), "tables": tables(found), "charts": charts}
    return pages.render("evrm_envs", "evaluation.html", **values)
