"""Charts as SVG, drawn by matplotlib.

The page sets titles and legends, so no instance's name reaches matplotlib, whose font lacks
many scripts.
"""

import functools
import io
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import ArrayLike

from evrm.core.resources import Resource

if TYPE_CHECKING:  # it takes half a second to import, which JSON and tables should not wait for
    from matplotlib.axes import Axes
    from matplotlib.axis import XAxis, YAxis

# It warns of a home folder that it cannot write to, and then does well without one.
logging.getLogger("matplotlib").setLevel(logging.ERROR)

Style = Literal["line", "dashed", "area", "points"]
# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#8a8f98", "#b8a800")
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))


@dataclass(frozen=True)
class Series:
    """Points that are not finite leave a gap."""

    label: str
    x: ArrayLike
    y: ArrayLike
    colour: str
    style: Style = "line"


@dataclass(frozen=True)
class Axis:
    label: str = ""
    show: Callable[[float], str] = "{:g}".format
    multiples: Sequence[float] = (1.0,)  # ticks are round in the largest of these that fits
    log: bool = False
    low: float | None = 0.0  # None to fit the series
    high: float | None = None
    ticks: Sequence[float] | None = None

    def mark(self, side: "XAxis | YAxis", low: float, high: float) -> None:
        from matplotlib.ticker import LogLocator, MaxNLocator

        unit = max((m for m in self.multiples if 2 * m <= high), default=self.multiples[0])
        decades = LogLocator(subs=(1, 2, 5) if high < 1000 * low else (1,), numticks=99)
        locator = decades if self.log and high > 4 * low else MaxNLocator(5, steps=[1, 2, 5, 10])
        ticks = self.ticks or [tick * unit for tick in locator.tick_values(low / unit, high / unit)]
        ticks = [tick for tick in ticks if low <= tick <= high * (1 + 1e-12)]
        side.set_ticks(ticks, [self.show(tick) for tick in ticks])
        side.set_label_text(self.label)


@dataclass(frozen=True)
class Chart:
    title: str
    series: Sequence[Series]
    x: Axis
    y: Axis
    height_px: int = 200

    @property
    def legend(self) -> dict[str, str]:
        return {each.label: each.colour for each in self.series}

    def draw(self, axes: "Axes") -> None:
        for each in self.series:
            x, y = np.asarray(each.x, float), np.asarray(each.y, float)
            y = np.where(np.isfinite(y) & ((y > 0) | (not self.y.log)), y, np.nan)
            known, points = np.pad(~np.isnan(y), 1), each.style == "points"
            # A point between two gaps has no line to show it, so it gets a small dot.
            dots = points | known[1:-1] & ~known[:-2] & ~known[2:]
            axes.plot(x, y, "--" if each.style == "dashed" else "-", color=each.colour)
            if dots.any():
                axes.plot(x[dots], y[dots], ".", color=each.colour, markersize=10 if points else 3)
            if each.style == "area":
                axes.fill_between(x, y, color=each.colour, alpha=0.2, linewidth=0)
        axes.relim()
        axes.autoscale()
        self.x.mark(axes.xaxis, *axes.set_xlim(self.x.low, self.x.high))
        self.y.mark(axes.yaxis, *axes.set_ylim(self.y.low, self.y.high))

    def svg(self) -> str:
        axes, file = _axes(self.height_px, self.x.label, self.y.label, self.y.log), io.StringIO()
        for drawn_before in (*axes.lines, *axes.collections):
            drawn_before.remove()
        self.draw(axes)
        axes.figure.canvas.print_figure(file, format="svg", metadata=_NO_METADATA)
        svg = "<svg" + file.getvalue().partition("<svg")[2]
        # A tenth of a pixel is enough, and halves the page.
        return re.sub(r"\nL (-?\d+\.?\d?)\d* (-?\d+\.?\d?)\d* ", r"L\1 \2", svg)


def style(axes: "Axes") -> None:
    axes.set(frame_on=False, axisbelow=True)
    axes.minorticks_off()
    axes.tick_params(length=0, pad=6, labelsize=11)
    axes.grid(axis="y", color="#8a8f98", alpha=0.3)  # faint on light and on dark


@functools.cache
def _axes(height_px: int, x_label: str, y_label: str, log: bool) -> "Axes":
    """Axes cost more to make than to draw, so charts of one shape share them."""
    import matplotlib.figure

    matplotlib.rcdefaults()  # the user's matplotlibrc is meant for other plots
    # Text stays text, which the page colours, and the same figures give the same file.
    matplotlib.rc("svg", fonttype="none", hashsalt="evrm")
    matplotlib.rc("font", family="DejaVu Sans", size=11)
    figure = matplotlib.figure.Figure((540 / 72, height_px / 72), dpi=72, frameon=False)
    figure.subplots_adjust(0.13, (40 if x_label else 24) / height_px, 0.95, 1 - 10 / height_px)
    style(axes := figure.add_subplot(yscale="log" if log else "linear"))
    # Placing the labels by measuring the ticks would add a tenth to the time.
    axes.xaxis.set_label_coords(0.54, 16 / height_px, figure.transFigure)
    axes.yaxis.set_label_coords(-0.12, 0.5)
    return axes


def amount_axis(resource: str, high: float | None = None) -> Axis:
    """An amount that is shown as a bare number gets its unit as the axis's label."""
    unit = Resource(resource).kind.unit
    if unit.show(1)[-1].isdigit():
        return Axis(unit.name.replace("_", " "), high=high)
    return Axis("", lambda amount: unit.show(amount) if amount else "0", unit.multiples, high=high)
