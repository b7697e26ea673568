"""How an instance's use has surprised so far, which says what to trust and how much to add."""

import numpy as np

from evrm.calculator.policy.bursts import JUMP
from evrm.calculator.policy.levels import Features, Tick, column, named
from evrm.core.state import Array, Mask

# The levels that could have foretold this tick, by the name of their running miss.
_GUESSES = {f"miss_of_{mean}": mean for mean in ("mean_3", "mean_10", "mean_250")} | {
    f"miss_of_{band}_period": f"{band}_period_now" for band in ("short", "long")
}
# Each running mean's rate, and the size below which all is the same once its log is taken.
_LOGGED = {
    "motion_5": (0.2, 0.001),
    "motion_50": (0.02, 0.003),
    **dict.fromkeys(_GUESSES, (0.02, 0.003)),
    "rise": (0.01, 0.003),
    "rise_tail": (0.005, 1e-5),
    "starved_rate": (0.003, 0.001),
    "starved_again": (0.003, 0.001),
}
_PLAIN = {"jump_rate": 0.01, "reversal": 0.02, "mean_pressure": 0.05}  # rates of those with no log
_RUNNING = {name: rate for name, (rate, _) in _LOGGED.items()} | _PLAIN
_RATES, _LEAST = column(_RUNNING.values()), column(least for _, least in _LOGGED.values())
_HIT_RATES = column([0.003] * 4)


def track(
    tick: Tick, last_change: Array, was_starved: Mask, earlier: Features
) -> tuple[Array, Features]:
    """The usual size of a change, and the signs. `earlier` are levels from before this tick."""
    size = np.abs(tick.change)
    misses = {name: (tick.level - earlier[g]) * (1 - tick.new) for name, g in _GUESSES.items()}
    rise = np.maximum(misses["miss_of_mean_10"], 0)
    now = {name: np.abs(miss) for name, miss in misses.items()} | {
        "motion_5": size,
        "motion_50": size,
        "rise": rise,
        "rise_tail": rise * rise,
        "starved_rate": tick.starved,
        "starved_again": tick.starved * was_starved,
        "jump_rate": tick.change > JUMP,
        "reversal": tick.change * np.sign(last_change),
        "mean_pressure": tick.history.pressure(1)[0],
    }
    kept = tick.follow("surprises", np.array([now[name] for name in _RUNNING], np.float32), _RATES)
    mean, log = named(_RUNNING, kept), named(_LOGGED, np.log(kept[: len(_LOGGED)] + _LEAST))
    usual = log["motion_50"]
    signs = {name: 1.5 * (log[name] - usual) for name in _GUESSES} | {
        "motion_5": 0.7 * (log["motion_5"] - usual),
        "motion_50": usual / 2 + 1.5,
        "motion_now": (np.log(size + 0.002) - usual) / 2,
        "rise": log["rise"] / 2 + 1.5,
        "rise_tail": log["rise_tail"] / 2 - log["rise"] - 1,
        "starved_rate": log["starved_rate"] / 2 + 2,
        "starved_again": log["starved_again"] - log["starved_rate"],
        "jump_rate": 2 * np.sqrt(mean["jump_rate"]),
        "reversal": mean["reversal"] / (mean["motion_50"] + 0.01),
        "mean_pressure": 2 * mean["mean_pressure"],
    }
    return mean["motion_50"], signs | _hits(tick, earlier)


def _hits(tick: Tick, earlier: Features) -> Features:
    """How much of each rise that a period foretold then came."""
    echoes, base = [earlier["short_period_now"], earlier["long_period_now"]], earlier["mean_30"]
    foretold = np.maximum(np.array(echoes) - base, 0) * (1 - tick.new)
    came = np.minimum(np.maximum(tick.level - base, 0), foretold)
    sums = tick.follow("hits", np.concatenate([foretold * came, foretold * foretold]), _HIT_RATES)
    return named(("short_period_hits", "long_period_hits"), 3 * sums[:2] / (sums[2:] + 1e-4) - 1)
