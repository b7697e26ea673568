"""Workloads from traces. A trace gives the shape of demand; its size is drawn like any other."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from evrm.core.errors import EvrmError
from evrm.core.resources import COMMON, MIB
from evrm.core.state import Array
from evrm_envs.generate import draw_sizes, log_uniform
from evrm_envs.traces import Trace
from evrm_envs.workload import Workload

# A mean under this is next to no demand: a tenth of a millicore, 1 MiB, 100 bytes a second.
NEXT_TO_NONE = np.array([1e-4, MIB, 100, 100])
MIN_TICKS = 8
MAX_INSTANCE_TICKS = 20_000_000


def common_step_s(traces: Sequence[Trace]) -> float:
    steps = [trace.step_s for trace in traces]
    if max(steps) > 2 * min(steps):
        raise EvrmError(
            f"these traces have steps from {min(steps):g} s to {max(steps):g} s, and a host has "
            "one tick; give one data set at a time"
        )
    return float(np.median(steps))


def series_of(traces: Sequence[Trace], piece_ticks: int = 10_000) -> tuple[list[Array], float]:
    """Each trace's demand [ticks, resources], without the ticks that have no figures, and the step.

    A trace longer than `piece_ticks` is cut into pieces, which are played side by side.
    A throttled reading understates demand, but nothing better is known, so it stands.
    """
    step_s = common_step_s(traces)
    found = []
    for trace in traces:
        usage = trace.on_grid(step_s, fill_s=3 * step_s).usage
        blank = np.full(len(next(iter(usage.values()))), math.nan)
        values = np.stack([usage.get(name, blank) for name in COMMON], 1)
        values = values[~np.isnan(values).all(1)]
        for column in values.T:
            if (known := np.flatnonzero(~np.isnan(column))).size:
                latest = np.searchsorted(known, np.arange(len(column)), "right") - 1
                column[:] = column[known[np.maximum(latest, 0)]]
        if len(values) >= MIN_TICKS:
            found += np.array_split(np.maximum(values, 0), math.ceil(len(values) / piece_ticks))
    if not found:
        raise EvrmError(f"no trace has {MIN_TICKS} samples; give longer ones")
    return found, step_s


def replay(
    series: Sequence[Array], step_s: float, seed: int | Generator = 0, instances: int = 10
) -> Workload:
    """Every series once and whole, on hosts of about `instances` containers with no limits."""
    rng = np.random.default_rng(seed)
    hosts = math.ceil(len(series) / instances)
    instances = math.ceil(len(series) / hosts)
    each = (hosts, 1, instances)
    ticks = max(map(len, series))
    if len(series) * ticks > MAX_INSTANCE_TICKS:
        raise EvrmError(
            f"{len(series):,} traces of up to {ticks:,} samples are more than the "
            f"{MAX_INSTANCE_TICKS:,} that are replayed at once; give fewer"
        )
    demand = np.zeros((hosts, ticks, len(COMMON), instances), np.float32)
    alive = np.zeros((hosts, ticks, 1, instances), bool)
    sizes = draw_sizes(rng, hosts, instances)
    left_out = np.zeros(len(COMMON), int)
    for index, values in enumerate(series):
        slot, host = divmod(index, hosts)
        mean = values.mean(0)
        left_out += mean < NEXT_TO_NONE
        scale = sizes[host, :, slot] / np.maximum(mean, NEXT_TO_NONE)
        demand[host, : len(values), :, slot] = np.where(mean >= NEXT_TO_NONE, values * scale, 0)
        alive[host, : len(values), 0, slot] = True
    return Workload(
        demand=demand,
        alive=alive,
        present=demand.max(1) > 0,
        owner_limit=np.full(sizes.shape, np.inf),
        guest=np.zeros(each, bool),
        patience=np.zeros(each),
        roughness=log_uniform(rng, 0.03, 0.6, each),
        coupling=np.zeros(each),
        step_s=step_s,
        left_out=tuple(left_out.tolist()),
    )


def excerpts(
    series: Sequence[Array], rng: Generator, count: int, ticks: int, variety: float
) -> list[Array]:
    """Random stretches for training, varied so that a few traces are not learnt by heart.

    `variety` is the chance of each larger alteration. At 0 the stretches are left as they are.
    """
    lengths = np.array([len(values) for values in series])
    ticks = min(ticks, int(np.quantile(lengths, 0.5, weights=lengths, method="inverted_cdf")))
    long_enough = np.flatnonzero(lengths >= ticks)

    def stretch() -> Array:
        index = rng.choice(long_enough)
        start = rng.integers(lengths[index] - ticks + 1)
        values = series[index][start : start + ticks].astype(np.float32)
        mean = values.mean(0)
        return np.where(mean >= NEXT_TO_NONE, values / np.maximum(mean, 1e-12), np.nan)

    def varied() -> Array:
        values = stretch() ** np.float32(rng.uniform(0.75, 1.25))
        if rng.random() < variety:  # a second program in the same instance
            values += np.nan_to_num(stretch()) * log_uniform(rng, 0.1, 1, len(COMMON))
        if rng.random() < variety:
            values += timer_job(rng, ticks)[:, None] * log_uniform(rng, 0.2, 2, 4) * (1, 0.3, 1, 1)
        values += log_uniform(rng, 1e-3, 0.3, len(COMMON))
        noise = rng.standard_normal(values.shape, np.float32)
        values *= np.exp(log_uniform(rng, 1e-3, 0.2, len(COMMON)) * noise)
        return values

    size = NEXT_TO_NONE.astype(np.float32) * 1000
    return [(varied() if variety else stretch()) * size for _ in range(count)]


def timer_job(rng: Generator, ticks: int) -> Array:
    """A pulse that recurs, now and then late or not at all."""
    period = int(log_uniform(rng, 4, 300, 1)[0])
    starts = np.arange(rng.integers(period), ticks - 1, period)
    starts += rng.random(len(starts)) < rng.uniform(-0.3, 0.3)
    pulses = np.zeros(ticks)
    pulses[starts] = np.exp(rng.uniform(0, 0.5) * rng.standard_normal(len(starts)))
    pulses[starts] *= rng.random(len(starts)) > rng.uniform(-0.3, 0.3)
    shape = rng.uniform(0.3, 1, int(log_uniform(rng, 1, 2 + period / 16, 1)[0]))
    job: Array = np.convolve(pulses, shape)[:ticks] * period**0.6
    return job
