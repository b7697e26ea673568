"""A run's figures, from its track and its requests."""

from collections.abc import Sequence

import numpy as np

from evrm_bench.results import StackTrack
from evrm_bench.stack.client import Served

FULL_SPEED = 0.9
_SPAN_S = 0.5  # that a waking service's speed is taken over


def window_figures(track: StackTrack) -> dict[str, float]:
    """Sizes are averaged over the measuring window, and counters become their growth in it."""
    first, last = track.phases["latency"], track.phases["wake"]
    time_s = track.time_s[first : last + 1]

    def figure(key: str, series: list[float]) -> float:
        if not key.endswith("_bytes"):
            return series[last] - series[first]
        return float(np.trapezoid(series[first : last + 1], time_s) / (time_s[-1] - time_s[0]))

    figures = {key: figure(key, series) for key, series in track.host.items()}
    for name, own in track.services.items():
        figures |= {f"{name}.{key}": figure(key, series) for key, series in own.items()}
    paced, idle_s = track.phases["throughput"], track.host["serving_idle_s"]
    busy = 1 - (idle_s[paced] - idle_s[first]) / (track.time_s[paced] - time_s[0])
    return figures | {"serving_busy": busy, "start_bytes": track.host["memory_bytes"][0]}


def latency_figures(served: Served, from_s: float) -> dict[str, float]:
    latencies_s = served.latencies_s[served.ends_s >= from_s]
    if not len(latencies_s):
        return {}
    p50_s, p99_s = map(float, np.percentile(latencies_s, (50, 99)))
    return {"p50_s": p50_s, "p99_s": p99_s, "samples": len(latencies_s)}


def requests_per_s(turns: Sequence[Served], turn_s: float) -> float:
    """A turn lasts until its last answer, however late."""
    seconds = sum(turn.ends_s.max(initial=turn_s) for turn in turns)
    return float(sum(len(turn.ends_s) for turn in turns) / seconds)


def flat_out_figures(turns: Sequence[Served], turn_s: float) -> dict[str, float]:
    latencies_s = np.concatenate([turn.latencies_s for turn in turns])
    tail = {"flat_out_p99_s": float(np.percentile(latencies_s, 99))} if len(latencies_s) else {}
    return {"requests_per_s": requests_per_s(turns, turn_s)} | tail


def wake_figures(served: Served, full_per_s: float, longest_s: float) -> dict[str, float]:
    """`wake_s` is when the first span at full speed begins, or `longest_s` if there is none."""
    starts_s = np.arange(0, longest_s - _SPAN_S + 1e-9, 0.05)
    before, after = (np.searchsorted(served.ends_s, at) for at in (starts_s, starts_s + _SPAN_S))
    fast_s = starts_s[after - before >= FULL_SPEED * full_per_s * _SPAN_S]
    return {
        "wake_s": float(fast_s[0]) if len(fast_s) else longest_s,
        "woke": float(len(fast_s) > 0),
        "wake_speed": requests_per_s([served], longest_s) / full_per_s,
    }
