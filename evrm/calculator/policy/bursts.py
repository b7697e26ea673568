"""How high an instance's bursts go, how long they last, and how far apart they are."""

import numpy as np

from evrm.calculator.policy.levels import Features, Tick
from evrm.core.state import Array, Mask

JUMP = 0.4  # a change of this much in the level begins a new phase
_LONGEST_TICKS = 2000
_RECENT = 0.3  # the weight of the latest burst or phase in what is usual


def track(tick: Tick, peak: Array) -> tuple[Features, Features]:
    """The levels that bursts reach, and signs of when they come. `peak` is the long-term one."""
    level, starved = tick.level, tick.starved
    run, peak_was_starved = tick.history.kept("starvation", 2)
    run[...] = np.minimum(run + 1, _LONGEST_TICKS) * starved
    peak_was_starved += (level >= peak) * (starved - peak_was_starved)

    # A starved instance hides how high it would go. Earlier bursts are the best guess.
    tops = last, usual, seen_whole, landing = tick.history.kept("tops", 4)
    began, rose = run == 1, tick.change > JUMP
    tops += tick.new * (level - tops)
    usual += np.float32(_RECENT) * (last - usual) * began
    np.maximum(last * ~began, level, out=last)
    np.maximum(seen_whole + 0.002 * (level - seen_whole), level * (1 - starved), out=seen_whole)
    landing += rose * (level - landing)
    levels = {
        "last_top": last,
        "usual_top": usual,
        "peak_seen_whole": seen_whole,
        "after_last_rise": landing,
    }
    signs = {"starved_ticks": np.log(run + 1), "peak_was_starved": peak_was_starved}
    return levels, signs | _phases(tick, rose)


def _phases(tick: Tick, rose: Mask) -> Features:
    """For high and low phases: the time since one began, against the last one's and the usual."""
    since, lasted, usual, irregular = tick.history.kept("phases", 4, 2)
    jumped = np.array([rose, tick.change < -JUMP])
    np.minimum(since + 1, _LONGEST_TICKS, out=since)
    ended = jumped[::-1] & (since <= since[::-1])
    lasted += ended * (np.log(since) - lasted)
    first = usual == 0
    irregular += (
        np.float32(_RECENT) * (np.abs(lasted - usual) + 1e-9 - irregular) * (ended & ~first)
    )
    usual += np.maximum(np.float32(_RECENT), first) * (lasted + 1e-3 - usual) * ended
    since *= ~jumped
    elapsed = np.log(since + 1)
    signs = {"since_rise": elapsed[0] / 3 - 1, "since_fall": elapsed[1] / 3 - 1}
    for sign, pair in (
        ("left", np.tanh(3 * (lasted - elapsed))),
        ("usually_left", np.tanh(2 * (usual - elapsed))),
        ("irregular", np.sqrt(irregular)),
    ):
        signs[f"high_phase_{sign}"], signs[f"low_phase_{sign}"] = pair
    return signs
