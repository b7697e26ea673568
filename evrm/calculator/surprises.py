"""How an instance's use has surprised so far, which says what to trust and how much to add."""

import numpy as np

from evrm.calculator.bursts import JUMP
from evrm.calculator.levels import Tick, column, means
from evrm.calculator.state import Array

# What each running mean takes in, and its rate.
_RATES = {
    "motion_5": 0.2,
    "motion_50": 0.02,
    **{f"miss_of_{guess}": 0.02 for guess in ("mean_3", "mean_10", "mean_250")},
    **{f"miss_of_{band}_period": 0.02 for band in ("short", "long")},
    "rise": 0.01,
    "rise_tail": 0.005,
    "starved_rate": 0.003,
    "starved_again": 0.003,
    "jump_rate": 0.01,
    "reversal": 0.02,
    "mean_pressure": 0.05,
}
SIGNS = (*_RATES, "motion_now", "short_period_hits", "long_period_hits")
_COLUMN = column(*_RATES.values())
# Those with a log taken, and the size below which all is the same.
_LEAST = column(0.001, *[0.003] * 7, 1e-5, 0.001, 0.001)
_HIT_RATES = column(*[0.003] * 4)


def track(tick: Tick, last_change: Array, echoes: Array) -> tuple[Array, list[Array]]:
    """The usual size of a change, and the SIGNS. Call it before `levels.track`.

    `echoes` are the levels one short and one long period ago.
    """
    level, change, size = tick.level, tick.change, np.abs(tick.change)
    guesses = means(tick.history)
    misses = (level - np.concatenate([guesses[[0, 1, 3]], echoes])) * (1 - tick.new)
    rise, pressure = np.maximum(misses[1], 0), tick.history.pressure(1)[0]
    again = tick.starved * (tick.history.kept("starvation", 2)[0] > 0)
    now = [size, size, *np.abs(misses), rise, rise * rise, tick.starved, again, change > JUMP]
    now += [change * np.sign(last_change), pressure]
    kept = tick.follow("surprises", np.array(now, np.float32), _COLUMN)

    logs = np.log(kept[: len(_LEAST)] + _LEAST)
    fast, usual, missed, (rise, tail, starved, again) = *logs[:2], logs[2:-4], logs[-4:]
    jumps, reversal, pressure = kept[len(_LEAST) :]
    signs = [0.7 * (fast - usual), usual / 2 + 1.5, *(1.5 * (missed - usual))]
    signs += [rise / 2 + 1.5, tail / 2 - rise - 1, starved / 2 + 2, again - starved]
    signs += [2 * np.sqrt(jumps), reversal / (kept[1] + 0.01), 2 * pressure]
    signs += [(np.log(size + 0.002) - usual) / 2, *_hits(tick, echoes, guesses[2])]
    return kept[1], signs


def _hits(tick: Tick, echoes: Array, base: Array) -> Array:
    """How much of each rise that a period foretold then came."""
    foretold = np.maximum(echoes - base, 0) * (1 - tick.new)
    came = np.minimum(np.maximum(tick.level - base, 0), foretold)
    sums = tick.follow("hits", np.concatenate([foretold * came, foretold * foretold]), _HIT_RATES)
    hits: Array = 3 * sums[:2] / (sums[2:] + 1e-4) - 1
    return hits
