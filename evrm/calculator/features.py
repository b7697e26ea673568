"""What the actor sees: one row of scale-free features for each instance and resource.

The first features are amounts, as squeezed logs over the last use. The actor blends these, so that
"as much as one period ago" is exact at any scale.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from evrm.calculator import bursts, levels, periods, surprises
from evrm.calculator.levels import TINY, Tick, level_of
from evrm.calculator.state import COMPRESSIBLE, KERNEL_LENDS, Array, History, HostState, total
from evrm.resources import CPU, MEMORY, RESOURCES

# Actions near 0 move in per cents, and the ends span a factor of 8,600: from idle to flat out.
FINE, STRETCH = 0.1, 5.2
# The price of a unit of unused share, in units of unmet demand, over which actors are trained.
LOW_PRICE, HIGH_PRICE = 0.002, 4.0

_LAGS = np.array([1, 2, 3, 4])
_STARVED = 0.95  # at this pressure, use says only that demand was higher
_STARVED_LIFT = 0.3
_KNEE, _SCALE = 0.03, 0.3  # squeezing keeps logs below the knee, and takes the root above it

_AMOUNTS = (
    *(f"lag_{lag}" for lag in _LAGS),
    *levels.AMOUNTS,
    *bursts.AMOUNTS,
    *periods.AMOUNTS,
    "share",
)
_GAPS = (*(f"change_of_{name}" for name in RESOURCES), "cpu_over_mean", "memory_under_peak")
_SIGNS = (
    *surprises.SIGNS,
    *bursts.SIGNS,
    *periods.SIGNS,
    *("starved", "cpu_starved", "any_starved", "pressure", "last_pressure"),
    *("lent", "pool_used", "part_of_fair", "rescued", "age"),
    *("memory", "network", "hard_memory", "price"),
)


def to_action(log_multiple: Array) -> Array:
    size = np.abs(log_multiple) / FINE  # this is arcsinh, which numpy takes ten times as long for
    action: Array = np.copysign(np.log(size + np.sqrt(size * size + 1)), log_multiple) / STRETCH
    return action


def to_log_multiple(action: Array) -> Array:
    grown = np.exp(STRETCH * action)
    log_multiple: Array = FINE / 2 * (grown - 1 / grown)
    return log_multiple


def to_share(action: Array, reference: Array) -> Array:
    share: Array = reference * np.exp(to_log_multiple(action))
    return share


def unsqueezed(amounts: Any) -> Any:
    """The logs over last use that amount features stand for, in numpy or torch."""
    return amounts * (abs(amounts) + 2 * _SCALE) * (_KNEE / _SCALE**2)


def _squeeze(logs: Array) -> None:
    logs *= _SCALE / _KNEE
    logs /= np.sqrt(np.abs(logs) * (1 / _SCALE) + 1) + 1


def price_feature(price: Array | float) -> Array:
    """-1 at the lowest price and 1 at the highest."""
    position = np.log(np.clip(price, LOW_PRICE, HIGH_PRICE) / LOW_PRICE)
    feature: Array = 2 * position / np.log(HIGH_PRICE / LOW_PRICE) - 1
    return feature


def observe(state: HostState, history: History, price: Array | float) -> tuple[Array, Array]:
    """Features [features, hosts, resources, instances] and the reference level. Once a tick."""
    last_pressure, pressure = history.pressure(2)
    starved = (pressure >= _STARVED).astype(np.float32)
    level = level_of(history.usage(1)[0]) + _STARVED_LIFT * starved
    seen = history.kept("seen")
    seen += history.age > 0
    tape = periods.Tape(history, level, starved, new=seen <= 1)
    lags = tape.back(_LAGS)
    change = level - lags[0]
    tick = Tick(
        history, level, change, starved, (seen <= 1).astype(np.float32), 1 / np.maximum(seen, 1)
    )
    echoes, period_signs = tape.echoes()
    motion, surprise_signs = surprises.track(tick, lags[0] - lags[1], echoes[periods.NOW])
    running = levels.track(tick, motion)
    tops, burst_signs = bursts.track(tick)
    share, ceiling = level_of(np.array([state.share, state.ceiling]))

    features = np.empty((len(_AMOUNTS) + len(_GAPS) + len(_SIGNS), *level.shape), np.float32)
    amounts, gaps, signs = np.split(features, [len(_AMOUNTS), -len(_SIGNS)])
    np.concatenate([lags, *running, tops, echoes, share[None]], out=amounts)
    amounts -= level
    gaps[:-2] = change.transpose(1, 0, 2)[:, :, None]
    gaps[-2] = (level - levels.means(history)[2])[:, CPU, None]
    gaps[-1] = 2 * (levels.highest(history) - level)[:, MEMORY, None]
    _squeeze(features[: -len(_SIGNS)])

    pool = np.maximum(state.pool, TINY)
    rest = (
        *surprise_signs,
        *burst_signs,
        *period_signs,
        starved,
        starved[:, CPU, None],
        2 * starved.mean(1, keepdims=True),
        pressure,
        last_pressure,
        np.minimum(ceiling - share, 1),
        np.minimum(total(history.usage(1)[0] * state.managed) / pool, 1),
        np.minimum(state.share * (state.headcount / pool), 2),
        _rescued(history, share),
        np.log(np.minimum(seen, 1000) + 1) / 4 - 1,
        ~COMPRESSIBLE,
        KERNEL_LENDS,
        state.hard_memory & ~COMPRESSIBLE,
        price_feature(price) * 2,
    )
    for row, values in zip(signs, rest, strict=True):
        row[...] = values
    return features, TINY * np.exp(level)


def remember(history: History, proposed: Array, state: HostState) -> None:
    """Note what was asked for, so that the next tick can tell whether the guard gave more."""
    history.kept("asked")[...] = level_of(np.fmax(proposed, state.share))


def _rescued(history: History, share: Array) -> Array:
    """Near 1 where the guard has been acting lately, on any resource of this instance."""
    asked, rescued = history.kept("asked"), history.kept("rescued")
    raised = (share > asked + 0.15) & (asked > 2) & COMPRESSIBLE
    np.maximum(rescued * 0.999 + 1e-12, raised.any(1, keepdims=True), out=rescued)
    return rescued


def observe_as_paper(
    state: HostState, history: History, price: Array | float
) -> tuple[Array, Array]:
    """The paper's state: each instance's allocations and utilisations. Actions scale the share."""
    reference = np.maximum(state.share, TINY).astype(np.float32)
    used = np.minimum(history.usage(1)[0] / reference, 2)
    held = np.minimum(state.share * state.headcount / np.maximum(state.pool, TINY), 4)
    rows = [used, held, *used.transpose(1, 0, 2)[:, :, None], *held.transpose(1, 0, 2)[:, :, None]]
    rows += [~COMPRESSIBLE, KERNEL_LENDS, price_feature(price)]
    return np.array(np.broadcast_arrays(*rows), np.float32), reference


@dataclass(frozen=True)
class FeatureSet:
    """A model file lists `names`, and only runs on the set that has exactly those."""

    names: tuple[str, ...]
    observe: Callable[[HostState, History, Array | float], tuple[Array, Array]]
    amounts: int = 0  # how many of the first features an actor may blend


FEATURE_SETS = {
    "history": FeatureSet(_AMOUNTS + _GAPS + _SIGNS, observe, len(_AMOUNTS)),
    "paper": FeatureSet(
        (
            *("utilisation", "allocation"),
            *(f"{kind}_{name}" for kind in ("utilisation", "allocation") for name in RESOURCES),
            *("memory", "network", "price"),
        ),
        observe_as_paper,
    ),
}
