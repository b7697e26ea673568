"""The page and the JSON of `evrm report`."""

import html
import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, SupportsIndex

import numpy as np

from evrm.backends import SPECS
from evrm.core.resources import COMMON, CPU, MEMORY, MIB, show
from evrm.core.snapshot import finite
from evrm.core.state import Array
from evrm.core.version import __version__
from evrm.views import plot, rightsize
from evrm.views.moments import show_moment, show_span
from evrm.views.plot import Axis, Series, escape
from evrm.views.summary import SHORT_FROM, InstanceSummary, Summary, ratio

MOST_PLOTTED = 40
_TITLES = dict(zip(COMMON, ("CPU (cores)", "Memory", "Network in", "Network out"), strict=True))
_BLUE, _ORANGE, _GREEN, _RED, _, _SKY, _GREY, _ = plot.COLOURS
_TICK_STEPS_S = (1, 2, 5, 15, 30, 60, 120, 300, 900, 1800, 3600, 10800, 21600, 43200, 86400)
_DAY_S = 86400

Total = Callable[[str], Array]


def figures(total: Total, resource: SupportsIndex) -> dict[str, float]:
    """Ratios of time or amounts, and counts. NaN where there is nothing to divide by."""

    def of(key: str) -> float:
        return float(total(key)[resource])

    return {
        "unused_limit_ratio": ratio(of("limit_unused"), of("limit")),
        "unused_share_ratio": ratio(of("share_unused"), of("shared")),
        "short_ratio": ratio(of("short_s"), of("seconds")),
        "short_with_room_ratio": ratio(of("short_with_room_s"), of("short_s")),
        "above_ceiling_ratio": ratio(of("above_ceiling_s"), of("managed_s")),
        "beyond_limit_ratio": ratio(of("beyond_limit"), of("used")),
        "share_changes": of("share_changes"),
        "ceiling_changes": of("ceiling_changes"),
    }


def to_json(summary: Summary) -> dict[str, Any]:
    def by_resource(total: Total) -> dict[str, Any]:
        return {
            name: {key: finite(value) for key, value in figures(total, r).items()}
            for r, name in enumerate(COMMON)
        }

    instances = []
    for instance in summary.instances:
        size, described = rightsize.size_of(instance), by_resource(instance.total)
        for r, name in enumerate(COMMON):
            described[name] |= {
                "mean": finite(instance.mean("used", r)),
                "max": finite(float(instance.peak[r])),
                "owner_limit": finite(float(instance.owner_limit[r])),
            }
        described["cpu"]["suggested_limit"] = size.cores
        described["memory"]["suggested_limit"] = size.memory_mib and size.memory_mib * MIB
        about = {"name": instance.name, "backend": instance.backend}
        instances.append(about | {"class": instance.service_class} | described)
    return {
        "start": summary.start_s,
        "end": summary.end_s,
        "modes": {mode: by_resource(partial(summary.total, mode)) for mode in summary.modes},
        "instances": instances,
        "paste": dict(_texts_to_paste(summary)),
        "damaged": summary.damaged,
    }


def to_html(summary: Summary) -> str:
    span = f"{show_moment(summary.start_s)} to {show_moment(summary.end_s)}"
    about = (
        f"{span} ({show_span(summary.end_s - summary.start_s)}) · {len(summary.instances)}"
        f" instances · policy {', '.join(sorted(summary.policies))} · evrm {__version__}"
    )
    body = [f"<p class=soft style=max-width:none>{escape(about)}</p>"]
    if summary.damaged:
        body.append(_p(f"Left out: damaged lines in {', '.join(summary.damaged[:5])}."))
    for mode in summary.modes:
        body += _outcome(summary, mode)
    for section in (_host, _overview, _static_limits, _plots):
        body += section(summary)
    return plot.page("EVRM report", body)


def _outcome(summary: Summary, mode: str) -> Iterator[str]:
    dry, total = mode == "dry-run", partial(summary.total, mode)
    mark = " (estimate)" * dry
    active = [r for r in range(len(COMMON)) if r <= MEMORY.row or total("managed_s")[r]]
    each = [figures(total, r) for r in active]
    yield f"<h2>{'What EVRM would have done' if dry else 'What EVRM did'}</h2>"
    if dry:
        yield _p(
            "A dry run: nothing was changed. Use and shortage were measured under the owners'"
            " limits. The rest is an estimate, since work behaves differently once a limit moves."
        )
    cards = [
        (
            f"Unused {title}",
            f"{_percent(found['unused_share_ratio'])} of EVRM's shares",
            f"against {_percent(found['unused_limit_ratio'])} of the owners' limits"
            if found["unused_limit_ratio"] >= 0
            else "the owners set no limits",
        )
        for title, found in zip((f"CPU{mark}", f"memory{mark}"), each, strict=False)
    ]
    cpu = each[CPU]
    gain = f"{_percent(cpu['beyond_limit_ratio'])} of use lay beyond the owners' limits"
    if dry:
        room = _percent(cpu["short_with_room_ratio"])
        gain = f"EVRM had room for {room} of that (estimate)" if cpu["short_ratio"] > 0 else ""
    cards.append(("Short of CPU", f"{_percent(cpu['short_ratio'])} of the time", gain))
    card = "<div><small>{}</small><b>{}</b><small>{}</small></div>"
    yield f"<div class=cards>{''.join(card.format(*map(escape, c)) for c in cards)}</div>"
    columns = {
        "unused_limit_ratio": "Owners' limits unused",
        "unused_share_ratio": f"Shares unused{mark}",
        "short_ratio": "Time short",
        **(
            {
                "short_with_room_ratio": "Of that, with a higher ceiling (estimate)",
                "above_ceiling_ratio": "Time it would have been capped (estimate)",
            }
            if dry
            else {"beyond_limit_ratio": "Use beyond the owners' limits"}
        ),
        "share_changes": f"Share changes{mark}",
        "ceiling_changes": f"Ceiling changes{mark}",
    }
    yield plot.table(
        ["", *columns.values()],
        (
            [COMMON[r]]
            + [_percent(found[k]) if k.endswith("ratio") else f"{found[k]:,.0f}" for k in columns]
            for r, found in zip(active, each, strict=True)
        ),
    )
    yield _p(
        "Waste is counted on shares, which are guarantees; ceilings are caps and may overlap."
        " A container's memory share is a reservation: by default its limit stays at the owner's"
        " or above."
        f" An instance is short while its pressure is {SHORT_FROM:.0%} or more: it is throttled,"
        " stalled, or held to its share. Times are summed over instances.",
        "soft",
    )


def _host(summary: Summary) -> Iterator[str]:
    # Instance by instance: a host with much churn has recorded many thousands.
    shape = (len(summary.bucket_times_s), len(COMMON))
    sums = {key: np.full(shape, np.nan) for key in ("usage", "share", "owner_limit")}
    most_ticks, pool = np.ones(shape), np.zeros(shape)
    for instance in summary.instances:
        own = instance.curves()
        most_ticks, pool = np.maximum(most_ticks, own["ticks"]), np.fmax(pool, own["pool"])
        for key, so_far in sums.items():
            # One that ran for a part of a bucket counts for that part.
            part = own[key] * own["ticks"]
            sums[key] = np.where(np.isnan(part), so_far, np.nan_to_num(so_far) + part)
    curves = {key: added / most_ticks for key, added in sums.items()}
    curves["pool"] = np.where(pool > 0, pool, np.nan)
    yield "<h2>All instances together</h2>"
    yield plot.grid(_charts(summary, curves))


def _overview(summary: Summary) -> Iterator[str]:
    def row(instance: InstanceSummary) -> list[str]:
        size = rightsize.size_of(instance)
        cells = [instance.name, instance.service_class]
        for r, suggested in (
            (CPU, size.cores),
            (MEMORY, size.memory_mib and size.memory_mib * MIB),
        ):
            amount, found = partial(show, COMMON[r]), figures(instance.total, r)
            cells += [
                f"{amount(instance.mean('used', r))} / {amount(instance.peak[r])}",
                _percent(found["unused_limit_ratio"]),
                _percent(found["short_ratio"]),
                f"{amount(instance.owner_limit[r])} → {amount(suggested)}",
            ]
        return cells

    titles = ("mean / peak", "limit unused", "time short", "limit → suggested")
    yield "<h2>Waste and starvation</h2>"
    headers = [f"{resource} {title}" for resource in ("CPU", "Memory") for title in titles]
    yield plot.table(["Instance", "Class", *headers], map(row, summary.instances), 2)


def _static_limits(summary: Summary) -> Iterator[str]:
    yield "<h2>Right-sized static limits (estimate)</h2>"
    yield _p(f"For running without EVRM. {rightsize.RULE}")
    if (span_s := summary.end_s - summary.start_s) < _DAY_S:
        warning = f"They rest on only {show_span(span_s)}; record your busiest time first."
        yield f"<p><b>{warning}</b></p>"
    for title, text in _texts_to_paste(summary):
        yield f"<h3>{escape(title)}</h3><pre>{html.escape(text)}</pre>"


def _texts_to_paste(summary: Summary) -> Iterator[tuple[str, str]]:
    for backend, spec in SPECS.items():
        by_name = sorted(summary.instances, key=lambda instance: instance.name)
        sizes = [rightsize.size_of(instance) for instance in by_name if instance.backend == backend]
        if known := [size for size in sizes if size.cores or size.memory_mib]:
            yield spec.limits_title, spec.write_limits(known)


def _plots(summary: Summary) -> Iterator[str]:
    yield "<h2>Each instance</h2>"
    note = f"A point is the mean over {show_span(summary.bucket_s)}."
    note += " Shares and ceilings of a dry run are estimates." * ("dry-run" in summary.modes)
    note += " A limit far above the use runs off the top of its plot."
    if len(summary.instances) > MOST_PLOTTED:
        note += f" These are the {MOST_PLOTTED} that used most CPU; choose others with --match."
    yield _p(note, "soft")
    for instance in summary.instances[:MOST_PLOTTED]:
        about = escape(f"{instance.backend}, {instance.service_class}")
        yield f"<h3>{escape(instance.name)} <small>{about}</small></h3>"
        curves = {key: curve for key, curve in instance.curves().items() if key != "pool"}
        yield plot.grid(_charts(summary, curves))


def _charts(summary: Summary, curves: dict[str, Array]) -> Iterator[str]:
    times_s = summary.bucket_times_s
    if "pressure" in curves:
        short = curves["pressure"] >= SHORT_FROM
        curves = curves | {"short": np.where(short, curves["usage"], np.nan)}
    for r, name in enumerate(COMMON):
        if r > MEMORY.row and not (curves["usage"][:, r] > 125).any():
            continue
        series = [
            Series(label, times_s, curves[key][:, r], style, colour)  # type: ignore[arg-type]
            for key, label, style, colour in (
                ("peak", "peak", "line", _SKY),
                ("usage", "use", "area", _BLUE),
                ("share", "share", "line", _GREEN),
                ("ceiling", "ceiling", "line", _ORANGE),
                ("pool", "pool", "line", _ORANGE),
                ("owner_limit", "owner's limit", "dashed", _GREY),
                ("short", "short", "points", _RED),
            )
            if key in curves and np.isfinite(curves[key][:, r]).any()
        ]
        tops = {each.label: float(np.nanmax(np.asarray(each.y))) for each in series}
        needed = max(tops.get(label, 0) for label in ("peak", "use", "share"))
        high = 1.08 * max((top for top in tops.values() if top <= 5 * needed), default=0)
        unit = (
            1.0
            if r == CPU.row
            else 125.0
            if r > MEMORY.row
            else MIB * (1024.0 if high > 2**31 else 1)
        )
        y = Axis(show=partial(_tick, name), unit=unit, high=high or None)
        yield plot.line_chart(_TITLES[name], series, _time_axis(summary), y, (540, 170))


def _tick(name: str, value: float) -> str:
    return f"{value:.3g}" if name == "cpu" or not value else show(name, value)


def _time_axis(summary: Summary) -> Axis:
    start_s, span_s = summary.start_s, summary.end_s - summary.start_s
    days_s = math.ceil(span_s / 6 / _DAY_S) * _DAY_S
    step_s = next((step for step in _TICK_STEPS_S if span_s / step <= 6), days_s)
    first_s = start_s + -(start_s + time.localtime(start_s).tm_gmtoff) % step_s
    ticks: Sequence[float] = [first_s + index * step_s for index in range(7)]
    pattern = "%H:%M:%S" if step_s < 60 else "%H:%M" if span_s < _DAY_S else "%a %H:%M"
    label = partial(show_moment, pattern="%b %d" if step_s >= _DAY_S else pattern)
    return Axis(show=label, low=start_s, high=summary.end_s, ticks=ticks)


def _percent(part: float) -> str:
    return "-" if math.isnan(part) else f"{part:.1%}" if 0 < part < 0.0995 else f"{part:.0%}"


def _p(text: str, kind: str = "") -> str:
    return f'<p class="{kind}">{escape(text)}</p>'
