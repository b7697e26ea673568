"""Running levels of use: means, peaks, troughs and quantiles over several spans."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from evrm.calculator.history import History
from evrm.core.state import Array

Features = dict[str, Array]


def column(values: Iterable[float]) -> Array:
    return np.array(list(values), np.float32).reshape(-1, 1, 1, 1)


def named(names: Iterable[str], stacked: Iterable[Array]) -> Features:
    return dict(zip(names, stacked, strict=True))


# Each running level by its name, with the part of a new reading that it takes in.
_MEANS = {"mean_3": 0.3, "mean_10": 0.1, "mean_30": 0.03, "mean_250": 0.004}
_PEAKS = {"peak_5": 0.2, "peak_25": 0.04, "peak_200": 0.005, "peak_2000": 0.0005}
_TROUGHS = {"trough_5": 0.2, "trough_50": 0.02}
_QUANTILES = {  # which quantile, and the rate
    "median": (0.5, 0.4),
    "quantile_85": (0.85, 0.4),
    "quantile_97": (0.97, 0.4),
    "slow_quantile_90": (0.9, 0.08),
    "slow_quantile_98": (0.98, 0.12),
}
_MEAN_RATES, _PEAK_RATES, _TROUGH_RATES = (column(d.values()) for d in (_MEANS, _PEAKS, _TROUGHS))
_PARTS, _QUANTILE_RATES = map(column, zip(*_QUANTILES.values(), strict=True))
_MOMENT_RATES = column((0.12, 0.004))
_LARGEST = 1e15  # its square is still a 32-bit number


def level_of(amount: Array, tiny: Array) -> Array:
    """The log scale on which features are taken. `log1p` is several times slower."""
    level: Array = np.log(np.abs(amount, dtype=np.float32) / tiny + 1)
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


def means(history: History) -> Features:
    """The running means as they stand."""
    return named(_MEANS, history.kept("means", len(_MEANS)))


def mean_use(history: History) -> Array:
    """Mean use over the last 250 ticks or so, in the resource's own unit."""
    use: Array = history.kept("plain_means", len(_MOMENT_RATES))[-1] * history.layout.tiny
    return use


def track(tick: Tick, motion: Array) -> Features:
    """Update the running levels. `motion` is the usual size of a change."""
    history, level = tick.history, tick.level
    peaks, troughs = history.kept("peaks", len(_PEAKS)), history.kept("troughs", len(_TROUGHS))
    quantiles = history.kept("quantiles", len(_QUANTILES))
    np.maximum(peaks + _PEAK_RATES * (level - peaks), level, out=peaks)
    np.minimum(troughs + _TROUGH_RATES * (level - troughs), level, out=troughs)
    rates = np.maximum(_QUANTILE_RATES, np.sqrt(tick.least_rate))
    quantiles += (_PARTS - (level < quantiles)) * rates * (motion + 0.005)
    if (new := tick.new > 0).any():
        troughs[:, new] = quantiles[:, new] = level[new]
    tick.follow("means", level, _MEAN_RATES)
    extremes = named(_PEAKS, peaks) | named(_TROUGHS, troughs)
    return means(history) | extremes | named(_QUANTILES, quantiles) | _plain(tick)


def _plain(tick: Tick) -> Features:
    """Means, means plus a deviation, and maxima, taken before the log so that spikes count."""
    readings, tiny = tick.history.usage(48), tick.history.layout.tiny
    usage = np.minimum(readings[-1] / tiny, _LARGEST)
    plain = tick.follow("plain_means", usage, _MOMENT_RATES)
    deviations = np.sqrt(tick.follow("variances", (usage - plain) ** 2, _MOMENT_RATES))
    lately = readings[-12:].max(0)
    amounts = named(("plain_mean_8", "plain_mean_250"), plain * tiny)
    amounts |= named(("deviation_8", "deviation_250"), (plain + deviations) * tiny)
    amounts |= {"highest_12": lately, "highest_48": np.maximum(lately, readings[:-12].max(0))}
    return named(amounts, level_of(np.array(list(amounts.values())), tiny))
