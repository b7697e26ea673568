"""Finding each instance's own periods, so that a recurring burst is met before it comes."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from evrm.calculator.history import History
from evrm.calculator.policy.levels import Features, named
from evrm.core.state import COMMON_ROWS, Array, Ints, Mask, total

# One period is sought in each band of lags, in ticks. The longest covers a five-minute job.
_BANDS = {"short": (2, 40), "long": (41, 304)}
_LONGEST = _BANDS["long"][1]
_DEPTH = 1024  # three of the longest periods; a power of two, so that a mask wraps an index
_EVERY = 16  # ticks between searches
_KEPT = (0.97, 0.993)  # the part of each band's evidence that outlasts a search
_SHARED = 2.0  # the weight of the instance's mean evidence, and of the host's, against a row's own

# (periods back, ticks later): the coming tick in the last three periods, and its neighbours.
_ECHOES = {"next": (1, 1), "now": (1, 0), "after": (1, 2), "next_2": (2, 1), "next_3": (3, 1)}
_PERIODS_BACK, _TICKS_LATER = np.array(list(_ECHOES.values()), np.int32).T[..., None]


class Tape:
    """A long ring of log levels, kept in the history. Making one records this tick's `level`.

    Levels are never negative, so the sign marks a reading that was capped: demand was higher still.
    """

    def __init__(self, history: History, level: Array, starved: Array, new: Mask) -> None:
        self._history = history
        self._ring = history.kept("tape", _DEPTH)
        # Kept per slot like all else; a new slot's is 0, so the largest is the true one.
        clock = history.kept("tape_clock")
        self._now = (int(clock.max(initial=0)) + 1) % _DEPTH
        clock[...] = self._now
        self._ring[self._now] = level * (1 - 2 * starved)
        if (fill := new & (level != self._ring[self._now - 1])).any():
            self._ring[:, fill] = level[fill]

    def back(self, ticks: Ints) -> Array:
        levels = self._ring[(self._now - ticks) % _DEPTH]
        return np.abs(levels, out=levels)

    def echoes(self) -> tuple[Features, Features]:
        """The levels of whole periods ago, and signs of how far to trust them."""
        period = self._history.kept("period", len(_BANDS))
        strength = self._history.kept("period_strength", len(_BANDS))
        if self._now % _EVERY == 0:
            self._search(period, strength)
        rows = period[0].size
        lags = np.maximum(period, 2).astype(np.int32).reshape(len(_BANDS), 1, rows)
        at = (self._now + _TICKS_LATER - _PERIODS_BACK * lags) & (_DEPTH - 1)
        levels = self._ring.reshape(-1).take(at * rows + np.arange(rows, dtype=np.int32))
        starved = (levels[:, 0] < 0).reshape(period.shape)
        levels = np.abs(levels).reshape(len(_BANDS), len(_ECHOES), *period.shape[1:])
        echoes: Features = {}
        signs: Features = {}
        for index, band in enumerate(_BANDS):
            echoes |= named((f"{band}_period_{echo}" for echo in _ECHOES), levels[index])
            signs[f"{band}_period_strength"] = strength[index]
            signs[f"{band}_period_was_starved"] = starved[index]
        return echoes, signs

    def _search(self, period: Array, strength: Array) -> None:
        """Add the last ticks to a running autocorrelation of changes, and take its peaks."""
        levels = self.back(np.arange(_EVERY + _LONGEST + 1))
        changes = (levels[:-1] - levels[1:]).reshape(len(levels) - 1, -1)
        np.clip(changes, -1.5, 1.5, out=changes)
        changes *= np.abs(changes)  # so that one burst a period outweighs the noise between
        windows = sliding_window_view(changes, _EVERY, axis=0)
        products = np.einsum("lrk,kr->lr", windows, changes[:_EVERY])
        products = products.reshape(len(products), *levels.shape[1:])
        for band, ((low, high), kept) in enumerate(zip(_BANDS.values(), _KEPT, strict=True)):
            evidence = self._history.kept(f"evidence_{band}", high - low + 1)
            energy = self._history.kept(f"energy_{band}")
            evidence *= kept
            evidence += products[low : high + 1]
            energy[...] = energy * kept + products[0] + 1e-6
            # An instance's resources tend to share a period, and so do neighbours on one clock.
            score = evidence / energy
            instance = score[COMMON_ROWS].mean(2, keepdims=True)
            score += _SHARED * (instance + total(instance) / max(instance.shape[-1], 1))
            index = _highest(score)
            period[band] = low + index
            found = np.take_along_axis(evidence, index[None], 0)[0]
            strength[band] = np.clip(2 * found / energy, 0, 2)


def _highest(values: Array) -> Ints:
    """The argmax over the first axis, where positive. `argmax` itself is ten times slower.

    Positive floats sort as their bits do, so the index can ride in the lowest nine.
    """
    bits = values.view(np.int32) & ~511
    bits |= np.arange(511, 511 - len(values), -1, dtype=np.int32)[:, None, None, None]
    index: Ints = 511 - (bits.max(0) & 511)
    return index
