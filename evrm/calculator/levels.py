"""Running levels of use: means, peaks, troughs and quantiles over several spans."""

from dataclasses import dataclass

import numpy as np

from evrm.calculator.state import Array, History
from evrm.resources import TABLE

# Use far below a floor is all the same, and an idle instance needs a finite log.
TINY = np.array([[resource.floor / 4] for resource in TABLE], np.float32)

AMOUNTS = (
    *("mean_3", "mean_10", "mean_30", "mean_250"),
    *("peak_5", "peak_25", "peak_200", "peak_2000", "trough_5", "trough_50"),
    *("median", "quantile_85", "quantile_97", "slow_quantile_90", "slow_quantile_98"),
    *("plain_mean_8", "plain_mean_250", "deviation_8", "deviation_250", "highest_12", "highest_48"),
)


def column(*values: float) -> Array:
    return np.array(values, np.float32).reshape(-1, 1, 1, 1)


_MEAN_RATES = column(0.3, 0.1, 0.03, 0.004)
_PEAK_RATES = column(0.2, 0.04, 0.005, 0.0005)
_TROUGH_RATES = column(0.2, 0.02)
_QUANTILES, _QUANTILE_RATES = column(0.5, 0.85, 0.97, 0.9, 0.98), column(0.4, 0.4, 0.4, 0.08, 0.12)
_MOMENT_RATES = column(0.12, 0.004)
_LARGEST = 1e15  # its square is still a 32-bit number


def level_of(amount: Array) -> Array:
    """The log scale on which features are taken. `log1p` is several times slower."""
    level: Array = np.log(np.abs(amount, dtype=np.float32) / TINY + 1)
    return level


@dataclass(frozen=True)
class Tick:
    """The newest reading of every row. Flags are 0 or 1, as arithmetic is faster than masking."""

    history: History
    level: Array
    change: Array  # of the level, since the tick before
    starved: Array  # use says only that demand was higher
    new: Array
    least_rate: Array  # until a window has filled, its mean is the plain mean of what there is

    def follow(self, key: str, values: Array, rates: Array) -> Array:
        """Move the running means `key`, one for each rate, towards `values`."""
        means = self.history.kept(key, len(rates))
        # The offset keeps a mean of zeros from decaying into denormal numbers, which are slow.
        means += np.maximum(rates, self.least_rate) * (values + 1e-9 - means)
        return means


def means(history: History) -> Array:
    """The levels `mean_3` to `mean_250`."""
    return history.kept("means", len(_MEAN_RATES))


def highest(history: History) -> Array:
    """The level `peak_2000`."""
    peak: Array = history.kept("peaks", len(_PEAK_RATES))[-1]
    return peak


def mean_use(history: History) -> Array:
    """Mean use over the last 250 ticks or so, in the resource's own unit."""
    use: Array = history.kept("plain_means", len(_MOMENT_RATES))[-1] * TINY
    return use


def track(tick: Tick, motion: Array) -> list[Array]:
    """The levels named in AMOUNTS. `motion` is the usual size of a change."""
    history, level = tick.history, tick.level
    peaks = history.kept("peaks", len(_PEAK_RATES))
    troughs = history.kept("troughs", len(_TROUGH_RATES))
    quantiles = history.kept("quantiles", len(_QUANTILES))
    np.maximum(peaks + _PEAK_RATES * (level - peaks), level, out=peaks)
    np.minimum(troughs + _TROUGH_RATES * (level - troughs), level, out=troughs)
    rates = np.maximum(_QUANTILE_RATES, np.sqrt(tick.least_rate))
    quantiles += (_QUANTILES - (level < quantiles)) * rates * (motion + 0.005)
    if (new := tick.new > 0).any():
        troughs[:, new] = quantiles[:, new] = level[new]
    return [tick.follow("means", level, _MEAN_RATES), peaks, troughs, quantiles, _plain(tick)]


def _plain(tick: Tick) -> Array:
    """Means, means plus a deviation, and maxima, taken before the log so that spikes count."""
    readings = tick.history.usage(48)
    usage = np.minimum(readings[-1] / TINY, _LARGEST)
    plain = tick.follow("plain_means", usage, _MOMENT_RATES)
    deviations = np.sqrt(tick.follow("variances", (usage - plain) ** 2, _MOMENT_RATES))
    lately = readings[-12:].max(0)
    tops = [lately, np.maximum(lately, readings[:-12].max(0))]
    return level_of(np.concatenate([plain * TINY, (plain + deviations) * TINY, tops]))
