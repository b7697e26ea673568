"""What the actor sees: one row of scale-free features for each instance and resource.

Amounts are logs over a reference level, squeezed by `to_action`. The action is an amount in the
same units, so "as much as one period ago" is a linear function of the features.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from evrm.calculator import periods
from evrm.calculator.state import COMPRESSIBLE, KERNEL_LENDS, Array, History, HostState, total
from evrm.resources import RESOURCES, TABLE

# Use far below a floor is all the same, and an idle instance needs a finite log.
TINY = np.array([[resource.floor / 4] for resource in TABLE], np.float32)
# Actions near 0 move in per cents, and the ends reach 90 times the reference, or a 90th of it.
FINE, STRETCH = 0.1, 4.5
# The price of a unit of unused share, in units of unmet demand, over which actors are trained.
LOW_PRICE, HIGH_PRICE = 0.002, 4.0

_LAGS = np.array([1, 2, 3, 4, 5, 6])
_JUMP = 0.4  # a change of this much in the log begins a new phase
_STARVED = 0.95  # at this pressure, use says only that demand was higher
_STARVED_LIFT = 0.3


def _column(*values: float) -> Array:
    return np.array(values, np.float32).reshape(-1, 1, 1, 1)


_MEAN_RATES = _column(0.3, 0.1, 0.03, 0.004)
_PEAK_RATES = _column(0.2, 0.04, 0.005)
_TROUGH_RATES = _column(0.2, 0.02)
_QUANTILES, _QUANTILE_RATES = _column(0.5, 0.85, 0.97, 0.6, 0.9), _column(0.4, 0.4, 0.4, 0.05, 0.08)
_MOMENT_RATES = _column(0.12, 0.004)
_MOTION_RATES = _column(0.2, 0.02, 0.02, 0.01, 0.05)

_AMOUNTS = (
    *(f"lag_{lag}" for lag in _LAGS),
    *("mean_3", "mean_10", "mean_30", "mean_250", "peak_5", "peak_25", "peak_200"),
    *("trough_5", "trough_50", "median", "quantile_85", "quantile_97"),
    *("slow_quantile_60", "slow_quantile_90"),
    *("plain_mean_8", "plain_mean_250", "deviation_8", "deviation_250", "highest_12", "highest_48"),
    *("after_last_rise", "after_last_fall"),
    *periods.AMOUNTS,
    *("share", "ceiling"),
    *(f"before_{name}" for name in RESOURCES),
    *("motion_5", "motion_50"),
)
_OTHERS = (
    *("reversal", "jump_rate", "mean_pressure", "starved", "pressure", "last_pressure"),
    *("since_rise", "since_fall", "high_phase_left", "low_phase_left"),
    *periods.SIGNS,
    *("pool_used", "pool_shared", "pool_pressure", "part_of_fair", "rescued", "age"),
    *("memory", "network", "hard_memory", "price"),
)


def to_action(log_multiple: Array) -> Array:
    action: Array = np.arcsinh(log_multiple / FINE) / STRETCH
    return action


def to_share(action: Array, reference: Array) -> Array:
    share: Array = reference * np.exp(FINE * np.sinh(STRETCH * action))
    return share


def price_feature(price: Array | float) -> Array:
    """-1 at the lowest price and 1 at the highest."""
    position = np.log(np.clip(price, LOW_PRICE, HIGH_PRICE) / LOW_PRICE)
    feature: Array = 2 * position / np.log(HIGH_PRICE / LOW_PRICE) - 1
    return feature


def observe(state: HostState, history: History, price: Array | float) -> tuple[Array, Array]:
    """Features [features, hosts, resources, instances] and the reference level. Once a tick."""
    pressure = history.pressure(1)[0]
    usage, starved = np.maximum(history.usage(1)[0], 0) / TINY, pressure >= _STARVED
    level = np.log1p(usage) + np.float32(_STARVED_LIFT) * starved
    seen = history.kept("seen")
    seen += history.age > 0
    tape = periods.Tape(history, level, starved, new=seen <= 1)
    lags = tape.back(_LAGS)
    change = level - lags[0]
    # Until a window has filled, its mean is the plain mean of what there is.
    least_rate = 1 / np.maximum(seen, 1)
    motion = _motion(history, change, lags[0] - lags[1], pressure, least_rate)
    landings, phases = _phases(history, level, change)
    echoes, signs = tape.echoes()
    share, ceiling = np.log1p(np.array([state.share, state.ceiling], np.float32) / TINY)

    features = np.empty((len(_AMOUNTS) + len(_OTHERS), *level.shape), np.float32)
    amounts, others = features[: len(_AMOUNTS)], features[len(_AMOUNTS) :]
    levels = [lags, *_trackers(history, level, motion[1], least_rate)]
    levels += [_moments(history, usage, least_rate), landings, echoes]
    levels.append(np.array([share, np.minimum(ceiling, share + 1)]))
    count = sum(map(len, levels))
    np.concatenate(levels, out=amounts[:count])
    amounts[:count] -= level
    amounts[count:-2] = -change.transpose(1, 0, 2)[:, :, None]
    amounts[-2:] = motion[:2]
    amounts *= 1 / FINE
    np.arcsinh(amounts, out=amounts)
    amounts *= 0.5

    rest = (
        motion[2] / (motion[1] + 0.01),
        np.sqrt(motion[3]) * 2,
        motion[4] * 2,
        starved,
        pressure,
        history.pressure(2)[0],
        *phases,
        *signs,
        *_pool_features(state, history),
        _rescued(history, share),
        np.log1p(np.minimum(seen, 1000)) / 4 - 1,
        ~COMPRESSIBLE,
        KERNEL_LENDS,
        state.hard_memory & ~COMPRESSIBLE,
        price_feature(price) * 2,
    )
    for row, values in zip(others, rest, strict=True):
        row[...] = values
    return features, TINY * np.exp(level)


def remember(history: History, proposed: Array, state: HostState) -> None:
    """Note what was asked for, so that the next tick can tell whether the guard gave more."""
    history.kept("asked")[...] = np.log1p(np.fmax(proposed, state.share) / TINY)


def _rescued(history: History, share: Array) -> Array:
    """Near 1 where the guard has been acting lately, on any resource of this instance."""
    asked, rescued = history.kept("asked"), history.kept("rescued")
    raised = (share > asked + 0.15) & (asked > 2) & COMPRESSIBLE
    np.maximum(rescued * 0.999, raised.any(1, keepdims=True), out=rescued)
    return rescued


def _trackers(history: History, level: Array, motion: Array, least_rate: Array) -> list[Array]:
    """Running means, peaks, troughs and quantiles."""
    means = history.kept("means", len(_MEAN_RATES))
    peaks = history.kept("peaks", len(_PEAK_RATES))
    troughs = history.kept("troughs", len(_TROUGH_RATES))
    quantiles = history.kept("quantiles", len(_QUANTILES))
    means += np.maximum(_MEAN_RATES, least_rate) * (level - means)
    np.maximum(peaks + _PEAK_RATES * (level - peaks), level, out=peaks)
    np.minimum(troughs + _TROUGH_RATES * (level - troughs), level, out=troughs)
    rates = np.maximum(_QUANTILE_RATES, np.sqrt(least_rate))
    quantiles += (_QUANTILES - (level < quantiles)) * rates * (motion + 0.005)
    if (new := least_rate == 1).any():
        troughs[:, new] = quantiles[:, new] = level[new]
    return [means, peaks, troughs, quantiles]


def _moments(history: History, usage: Array, least_rate: Array) -> Array:
    """Means, means plus a deviation, and maxima, taken before the log so that spikes count."""
    means, variances = history.kept("moments", 2, len(_MOMENT_RATES))
    rates, surprise = np.maximum(_MOMENT_RATES, least_rate), usage + 1e-9 - means
    means += rates * surprise
    variances += rates * ((1 - rates) * surprise * surprise + 1e-9 - variances)
    readings = history.usage(48)
    lately = readings[-12:].max(0)
    highest = np.array([lately, np.maximum(lately, readings[:-12].max(0))]) / TINY
    levels: Array = np.log1p(np.concatenate([means, means + np.sqrt(variances), np.abs(highest)]))
    return levels


def _motion(
    history: History, change: Array, last_change: Array, pressure: Array, least_rate: Array
) -> Array:
    """Running means of the size of changes (two), their reversal, jumps and pressure."""
    size = np.abs(change)
    now = np.array([size, size, change * np.sign(last_change), change > _JUMP, pressure])
    motion = history.kept("motion", len(_MOTION_RATES))
    # The offset keeps a mean of zeros from decaying into denormal numbers, which are slow.
    motion += np.maximum(_MOTION_RATES, least_rate) * (now + 1e-9 - motion)
    return motion


def _phases(history: History, level: Array, change: Array) -> tuple[Array, list[Array]]:
    """Where the last rise and fall led, how long ago, and how that compares with the last phase."""
    landings, since = history.kept("landings", 2), history.kept("since", 2)
    lasted = history.kept("lasted", 2)
    jumped = np.array([change > _JUMP, change < -_JUMP])
    np.copyto(landings, level, where=jumped | (landings == 0))
    np.minimum(since + 1, 2000, out=since)
    np.copyto(lasted, since, where=jumped[::-1] & (since <= since[::-1]))
    since *= ~jumped
    elapsed = np.log1p(since)
    left = np.tanh(3 * (np.log(np.maximum(lasted, 1)) - elapsed))
    return landings, [*(elapsed / 3 - 1), *left]


def _pool_features(state: HostState, history: History) -> list[Array]:
    pool, headcount = np.maximum(state.pool, TINY), state.headcount
    return [
        np.minimum(total(history.usage(1)[0] * state.managed) / pool, 1),
        np.minimum(total(state.share) / pool, 1) ** 4,
        total(history.pressure(1)[0] * state.managed) / headcount,
        np.minimum(state.share * (headcount / pool), 2),
    ]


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


FEATURE_SETS = {
    "history": FeatureSet(_AMOUNTS + _OTHERS, observe),
    "paper": FeatureSet(
        (
            *("utilisation", "allocation"),
            *(f"{kind}_{name}" for kind in ("utilisation", "allocation") for name in RESOURCES),
            *("memory", "network", "price"),
        ),
        observe_as_paper,
    ),
}
