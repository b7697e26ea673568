"""The settings that are tried for each rule: a first grid, and steps from any of its points."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from evrm_envs.evaluation.tally import Setting


@dataclass(frozen=True)
class Axis:
    """`ladder` holds every value that the search may reach, and `first` those that it starts on."""

    ladder: tuple[float, ...]
    first: tuple[float, ...]
    # Whether the parameter goes on above the ladder. Every ladder starts at its parameter's least.
    open_ended: bool = False


_WINDOWS = (1, 1.5, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512, 1024, 4096, 16384, 1e6)
_MARGINS = (0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 1, 1.05, 1.1, 1.15, 1.2, 1.3)
_MARGINS += (1.4, 1.5, 1.65, 1.8, 2, 2.5, 3, 4, 6)  # type: ignore[assignment]
_BOOSTS = (1, 1.05, 1.1, 1.2, 1.35, 1.5, 1.75, 2, 2.5, 3, 4, 6, 10, 20, 100, 1e6)
_PARTS = (0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.995, 1)


def _window(*first: float) -> Axis:
    return Axis(_WINDOWS, first)  # the last is longer than any run


def _margin(*first: float) -> Axis:
    return Axis(_MARGINS, first, open_ended=True)


def _part(*first: float) -> Axis:
    return Axis(_PARTS, first)


def _boost(*first: float) -> Axis:
    return Axis(_BOOSTS, first)


_THROTTLED = Axis((0, 0.1, 0.5, 1), (1,))
GRIDS: dict[str, dict[str, Axis]] = {
    "static": {"scale": _margin(0.1, 0.2, 0.4, 0.6, 0.8, 1)},
    "threshold": {
        "high": _part(0.7, 0.9, 1),
        "band": _part(0.6, 0.9),
        "boost": _boost(1.2, 2),
        "throttled": _THROTTLED,
    },
    "peak": {
        "window": Axis((1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64), (1, 2, 4, 16), open_ended=True),
        "margin": _margin(0.8, 1, 1.15, 1.4),
        "boost": _boost(1, 1.35, 2),
        "throttled": _THROTTLED,
    },
    "deviation": {
        "window": _window(1, 4, 32),
        "spread_window": _window(8, 128),
        "k": Axis(
            (0, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 8, 12, 20, 50),
            (0.1, 0.5, 1.5, 3),
            open_ended=True,
        ),
        "margin": _margin(1, 1.2),
        "boost": _boost(1.2, 2),
        "throttled": _THROTTLED,
    },
    "vpa": {
        "half_life": _window(1, 8, 128),
        "percentile": _part(0.5, 0.9),
        "margin": _margin(1, 1.3),
    },
    "autopilot": {
        "half_life": _window(1, 8, 128),
        "percentile": _part(0.5, 0.9),
        "margin": _margin(1.1, 1.4),
        "hold": _window(1),
    },
    "captain": {"target": _part(0.02, 0.1, 0.2, 0.3), "window": _window(2, 6)},
    "mom": {"free": _part(0.2, 0.5, 0.8), "step": _part(0.05, 0.3), "window": _window(2)},
    "proxmox": {"goal": _part(0.2, 0.5, 0.8), "step": _part(0.02, 0.2), "comfort": _part(0.2)},
}
PRICES = (100, 16, *(4 / 1.5**step for step in range(19)), 2e-3, 1e-3, 5e-4, 2e-4, 6e-5, 1e-5)


def first_settings(rule: str) -> list[Setting]:
    axes = GRIDS[rule]
    return [dict(zip(axes, at, strict=True)) for at in product(*(a.first for a in axes.values()))]


def neighbours(rule: str, setting: Setting) -> Iterator[Setting]:
    """The settings up to one rung away on one axis."""
    for key, axis in GRIDS[rule].items():
        rung = axis.ladder.index(setting[key])
        for value in axis.ladder[max(rung - 1, 0) : rung + 2]:
            yield setting | {key: value}


def on_an_edge(rule: str, setting: Setting) -> bool:
    axes = GRIDS[rule]
    return any(axis.open_ended and setting[key] == axis.ladder[-1] for key, axis in axes.items())
