"""How high an instance's bursts go, how long they last, and how far apart they are."""

import numpy as np

from evrm.calculator.levels import Tick, highest
from evrm.calculator.state import Array, Mask

JUMP = 0.4  # a change of this much in the level begins a new phase
_LONGEST_TICKS = 2000
_RECENT = 0.3  # the weight of the latest burst or phase in what is usual

AMOUNTS = ("last_top", "usual_top", "peak_seen_whole", "after_last_rise")
SIGNS = (
    *("starved_ticks", "peak_was_starved"),
    *("since_rise", "since_fall"),
    *(
        f"{phase}_phase_{sign}"
        for sign in ("left", "usually_left", "irregular")
        for phase in ("high", "low")
    ),
)


def track(tick: Tick) -> tuple[Array, list[Array]]:
    """The levels named in AMOUNTS, and the SIGNS. Call it after `levels.track`."""
    level, starved = tick.level, tick.starved
    run, peak_was_starved = tick.history.kept("starvation", 2)
    run[...] = np.minimum(run + 1, _LONGEST_TICKS) * starved
    peak_was_starved += (level >= highest(tick.history)) * (starved - peak_was_starved)

    # A starved instance hides how high it would go. Earlier bursts are the best guess.
    tops = last, usual, seen_whole, landing = tick.history.kept("tops", len(AMOUNTS))
    began, rose = run == 1, tick.change > JUMP
    tops += tick.new * (level - tops)
    usual += np.float32(_RECENT) * (last - usual) * began
    np.maximum(last * ~began, level, out=last)
    np.maximum(seen_whole + 0.002 * (level - seen_whole), level * (1 - starved), out=seen_whole)
    landing += rose * (level - landing)
    return tops, [np.log(run + 1), peak_was_starved, *_phases(tick, rose)]


def _phases(tick: Tick, rose: Mask) -> list[Array]:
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
    left, usually_left = np.tanh(3 * (lasted - elapsed)), np.tanh(2 * (usual - elapsed))
    return [*(elapsed / 3 - 1), *left, *usually_left, *np.sqrt(irregular)]
