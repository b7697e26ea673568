"""The decision on how much CPU to ask for where the next write may be minutes away."""

import numpy as np

from evrm.calculator.history import History
from evrm.calculator.policy.lasting.actor import Actor, running_means
from evrm.calculator.policy.levels import named
from evrm.core.state import CPU_ROW, Array, HostState

ASK_FEATURES = (
    *("use", "mean_10", "mean_60", "mean_600", "peak_60", "spread", "ceiling"),
    *("throttled", "throttled_10", "throttled_200", "throttled_at_peak", "age", "price"),
)
_LEAST_CORES = 0.01
_PEAK_DECAY = 0.999  # it halves in about twelve minutes
_WIDEST = np.log(5)


def ask(actor: Actor, state: HostState, history: History) -> Array:
    """From a fifth of the peak so far to five times it."""
    peak, was_throttled = history.kept("lasting.peak", 2)[:, *CPU_ROW]
    cores, throttled = history.usage(60)[:, *CPU_ROW] + _LEAST_CORES, state.pressure[CPU_ROW]
    peak[...] = np.maximum(peak * _PEAK_DECAY, cores[-1])
    was_throttled += (cores[-1] >= 0.95 * peak) * (throttled - was_throttled)
    means = running_means(history, "use", cores[-1], (10, 60, 600))
    spread = running_means(history, "spread", abs(cores[-1] - means[1]), (200,))[0]
    throttling = running_means(history, "throttling", throttled, (10, 200))
    features = named(("mean_10", "mean_60", "mean_600"), np.log(means / peak))
    features |= named(("throttled_10", "throttled_200"), 2 * np.sqrt(throttling))
    features |= {
        "use": np.log(cores[-1] / peak),
        "peak_60": np.log(cores.max(0) / peak),
        "spread": np.log(spread / means[2] + 0.01) / 2 + 1,
        "ceiling": np.log((state.ceiling[CPU_ROW] + _LEAST_CORES) / peak),
        "throttled": 2 * throttled,
        "throttled_at_peak": 2 * was_throttled,
        "age": np.log(np.clip(history.age[CPU_ROW], 1, 1000)) / 2 - 2,
    }
    asked: Array = peak * np.exp(_WIDEST * actor.decide(ASK_FEATURES, features))
    return asked
