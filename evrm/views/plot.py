"""Charts as inline SVG, and pages that need nothing but themselves.

Every text given to these functions is escaped. Only the `body` of a page is taken as HTML.
"""

import html
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from evrm.core.units import printable

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#8a8f98", "#b8a800")
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 22, 10, 24
_STYLE = """
:root{color-scheme:light dark;--ink:#1c2128;--soft:#5d6673;--line:#dfe3e8;--paper:#fff;
--card:#f5f7f9;--link:#0069a8}
@media(prefers-color-scheme:dark){:root{--ink:#e4e8ed;--soft:#9aa4b0;--line:#333a44;
--paper:#14171c;--card:#1d2229;--link:#6cb8ec}}
body{font:15px/1.5 system-ui,sans-serif;color:var(--ink);background:var(--paper);
max-width:1120px;margin:0 auto;padding:24px 20px 60px;overflow-wrap:anywhere}
h1{font-size:26px;margin:0}h2{font-size:19px;margin:36px 0 8px}h3{font-size:16px;margin:24px 0 4px}
p{max-width:76ch;margin:6px 0}a{color:var(--link)}small,.soft{color:var(--soft)}
.scroll{overflow-x:auto}table{border-collapse:collapse;margin:10px 0;font-size:14px;
font-variant-numeric:tabular-nums;overflow-wrap:normal}
th,td{padding:4px 12px;text-align:right;border-bottom:1px solid var(--line);white-space:nowrap}
th{color:var(--soft);font-weight:600;white-space:normal;vertical-align:bottom}
.text{text-align:left}tr>:first-child{padding-left:0;max-width:32ch;overflow:hidden;text-overflow:ellipsis}
pre{background:var(--card);padding:12px 14px;border-radius:6px;overflow-x:auto;font-size:13px}
.grid{display:grid;grid-template-columns:repeat(auto-fill,minmax(min(440px,100%),1fr));gap:8px 24px}
.grid>*{min-width:0}figure{margin:8px 0;max-width:760px;break-inside:avoid}
figcaption{font-size:13px;color:var(--soft)}figcaption b{color:var(--ink);margin-right:10px}
figcaption span{margin-right:10px;display:inline-block}
figcaption i{display:inline-block;width:10px;height:10px;border-radius:2px;margin-right:4px}
svg{width:100%;height:auto;font-size:11px}svg text{fill:var(--soft)}svg line{stroke:var(--line)}
.cards{display:flex;flex-wrap:wrap;gap:12px;margin:16px 0}
.cards div{background:var(--card);border-radius:8px;padding:10px 16px;flex:1 1 150px}
.cards b{display:block;font-size:22px}.cards small{display:block}
"""


@dataclass(frozen=True)
class Series:
    """Points that are not finite leave a gap."""

    label: str
    x: ArrayLike
    y: ArrayLike
    style: Literal["line", "dashed", "area", "points"] = "line"
    colour: str | None = None


@dataclass(frozen=True)
class Axis:
    label: str = ""
    show: Callable[[float], str] = "{:g}".format
    unit: float = 1.0  # ticks are round multiples of this
    log: bool = False
    low: float | None = None
    high: float | None = None  # what lies above it is not drawn
    ticks: Sequence[float] | None = None


class _Scale:
    """From an axis's values to pixels."""

    def __init__(self, axis: Axis, values: ArrayLike, start_px: float, end_px: float) -> None:
        self._axis, self._start_px, self._end_px = axis, start_px, end_px
        known = np.asarray(values, float)
        known = known[np.isfinite(known) & ((known > 0) | (not axis.log))]
        low, high = (float(known.min()), float(known.max())) if known.size else (1.0, 1.0)
        low, high = (low if axis.low is None else axis.low), (axis.high or high)
        if high <= low:
            high = low * 10 if axis.log else low + axis.unit
        self._low, self._high = low, high
        ticks = self._round_ticks() if axis.ticks is None else axis.ticks
        self.ticks = [tick for tick in ticks if self._low <= tick <= self._high]

    def _round_ticks(self) -> list[float]:
        if self._axis.log:
            powers = range(math.floor(math.log10(self._low)), math.ceil(math.log10(self._high)) + 1)
            return [m * 10.0**p for p in powers for m in ((1, 2, 5) if len(powers) < 5 else (1,))]
        rough = (self._high - self._low) / self._axis.unit / 5
        power = 10.0 ** math.floor(math.log10(rough))
        step = self._axis.unit * power * next(m for m in (1, 2, 5, 10) if m * power >= rough)
        first, last = math.ceil(self._low / step), math.floor(self._high / step + 1e-9)
        return [min(index * step, self._high) for index in range(first, last + 1)]

    def pixels(self, values: ArrayLike) -> list[float]:
        points = np.append(np.asarray(values, float), [self._low, self._high])
        if self._axis.log:
            points = np.log(np.where(points > 0, points, np.nan))
        part = np.clip((points[:-2] - points[-2]) / (points[-1] - points[-2]), -9, 9)
        part[~np.isfinite(points[:-2])] = np.nan
        return list((self._start_px + part * (self._end_px - self._start_px)).tolist())


def escape(text: object) -> str:
    return html.escape(printable(str(text)))


def line_chart(
    title: str,
    series: Sequence[Series],
    x: Axis | None = None,
    y: Axis | None = None,
    size: tuple[int, int] = (540, 200),
) -> str:
    """Unless told otherwise, a linear y axis starts at zero."""
    x, y, (width, height) = x or Axis(), y or Axis(), size
    bottom = height - _BOTTOM - 14 * bool(x.label)
    xs = np.concatenate([[], *(np.asarray(each.x, float) for each in series)])
    ys = np.concatenate([[np.nan if y.log else 0], *(np.asarray(s.y, float) for s in series)])
    left = _LEFT + 12 * bool(y.label)
    across, up = _Scale(x, xs, left, width - _RIGHT), _Scale(y, [*ys, *ys * 1.05], bottom, _TOP)
    marks = []
    for tick, px in zip(up.ticks, up.pixels(up.ticks), strict=True):
        marks.append(f'<line x1="{left}" x2="{width - _RIGHT}" y1="{px:.1f}" y2="{px:.1f}"/>')
        marks.append(_text(left - 6, px + 4, y.show(tick), "end"))
    for tick, px in zip(across.ticks, across.pixels(across.ticks), strict=True):
        marks.append(_text(px, bottom + 16, x.show(tick)))
    if x.label:
        marks.append(_text((left + width - _RIGHT) / 2, height - 4, x.label))
    if y.label:
        marks.append(f'<g transform="rotate(-90)">{_text(-(bottom + _TOP) / 2, 11, y.label)}</g>')
    legend = {s.label: s.colour or COLOURS[i % len(COLOURS)] for i, s in enumerate(series)}
    # An inner svg element cuts off what lies above the axis.
    marks.append(f'<svg width="{width}" height="{bottom + 4}">')
    marks += [
        _draw(across.pixels(each.x), up.pixels(each.y), each.style, legend[each.label], bottom)
        for each in series
    ]
    return _figure(title, legend, "".join(marks) + "</svg>", width, height)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> str:
    """The first `text_columns` are set left, and the rest, as numbers, right."""

    def line(tag: str, cells: Sequence[object]) -> str:
        kinds = [" class=text" * (index < text_columns) for index in range(len(cells))]
        pairs = zip(kinds, cells, strict=True)
        return f"<tr>{''.join(f'<{tag}{kind}>{escape(cell)}</{tag}>' for kind, cell in pairs)}</tr>"

    body = "\n".join(line("td", row) for row in rows)
    return f"<div class=scroll><table>{line('th', headers)}\n{body}</table></div>"


def grid(figures: Iterable[str]) -> str:
    return f"<div class=grid>{''.join(figures)}</div>"


def page(title: str, body: Iterable[str]) -> str:
    """The policy line tells the browser to run nothing and fetch nothing."""
    return "\n".join(
        [
            "<!doctype html><html lang=en><meta charset=utf-8>",
            '<meta name=viewport content="width=device-width,initial-scale=1">',
            "<meta http-equiv=Content-Security-Policy"
            " content=\"default-src 'none'; style-src 'unsafe-inline'\">",
            f"<title>{escape(title)}</title><style>{_STYLE}</style><h1>{escape(title)}</h1>",
            *body,
            "</html>\n",
        ]
    )


def _draw(xs: list[float], ys: list[float], style: str, colour: str, bottom: float) -> str:
    runs: list[list[tuple[float, float]]] = [[]]
    for x, y in zip(xs, ys, strict=True):
        if math.isnan(x + y):
            runs.append([])
        elif len(run := runs[-1]) > 1 and run[-2][1] == run[-1][1] == y and style != "points":
            run[-1] = (x, y)  # a flat stretch needs only its ends
        else:
            run.append((x, y))
    runs, colour = [run for run in runs if run], escape(colour)
    traced = ["M" + " ".join(f"{x:.1f},{y:.1f}" for x, y in [*run, run[-1]]) for run in runs]
    dash = ' stroke-dasharray="5 4"' * (style == "dashed")
    drawn = (
        f'<path d="{"".join(traced)}" fill="none" stroke="{colour}" stroke-width="1.5"'
        f' stroke-linejoin="round" stroke-linecap="round"{dash}/>'
    )
    if style == "area":
        closed = (f"{d}V{bottom}H{run[0][0]:.1f}Z" for d, run in zip(traced, runs, strict=True))
        drawn += f'<path d="{"".join(closed)}" fill="{colour}" opacity=".2"/>'
    if style == "points":
        dots = (f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3"/>' for run in runs for x, y in run)
        drawn += f'<g fill="{colour}">{"".join(dots)}</g>'
    return drawn


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _figure(title: str, legend: Mapping[str, str], marks: str, width: int, height: int) -> str:
    keys = "".join(
        f'<span><i style="background:{escape(colour)}"></i>{escape(label)}</span>'
        for label, colour in legend.items()
    )
    return (
        f"<figure><figcaption><b>{escape(title)}</b>{keys}</figcaption>"
        f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(title)}">{marks}</svg>'
        "</figure>"
    )
