"""From sweeps to the figures that `evrm eval` prints."""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np

from evrm.core.resources import COMMON, MEMORY
from evrm.core.state import Array
from evrm_envs.evaluation import grids
from evrm_envs.evaluation.curves import SLACKS, best_at, curve, curve_at, envelope, points, ratios
from evrm_envs.evaluation.sweep import Swept, best_settings
from evrm_envs.evaluation.tally import POOLS, Tally
from evrm_envs.workload import Workload

FORMAT_VERSION = 1
_RESAMPLES = 200
Report = dict[str, Any]


def report(
    workload: Workload,
    rules: Swept,
    references: Swept,
    agents: Sequence[Swept],
    named: Mapping[str, Swept] | None = None,
) -> Report:
    """Plain data. `agents` are models of one recipe, such as its seeds; their figures are averaged.

    Each of `named` is judged by itself.

    A ratio is None where the agent cannot reach a slack that a rule reaches, or no rule does.
    """
    present = np.flatnonzero(rules.tally.demand[0].any((0, 2))).tolist()
    each = np.array([_ratios(rules.tally, agent.tally) for agent in agents])
    named, samples = named or {}, resamples(rules.tally.demand.shape[-1])
    drawn = np.array(
        [
            _ratios(rules.tally, agent.tally, weights)
            for agent, weights in zip(cycle(agents), samples)
        ]
    )
    pools = {
        pool: {
            COMMON[r]: {
                "unmet_vs_best_rule": _mean(each[:, p, r]),
                "interval": interval(drawn[:, p, r]),
                **_details(workload, rules, agents, p, r),
                "curves": _curves(rules, references, {"ddpg": agents[0], **named}, samples, p, r),
                "ratios": each[:, p, r].mean(0),
            }
            for r in present
        }
        for p, pool in enumerate(POOLS)
    }
    best = [(rules.names[index], rules.settings[index]) for index in best_settings(rules)]
    found = {
        "format": FORMAT_VERSION,
        "unmet_vs_best_rule": {COMMON[r]: _mean(each[:, :, r]) for r in present},
        "interval": {COMMON[r]: interval(drawn[:, :, r]) for r in present},
        "by_model": [{COMMON[r]: _mean(one[:, r]) for r in present} for one in each],
        "policies": [_entry(*each, rules, samples, present) for each in named.items()],
        "slacks": SLACKS,
        "instances": int(workload.alive.any(1).sum()),
        "ticks": workload.ticks,
        "step_s": workload.step_s,
        "left_out": dict(zip(COMMON, workload.left_out, strict=True)),
        "lend_spare": False,
        "rule_settings": len(rules.names),
        "optima_on_an_edge": [_spelled(*entry) for entry in best if grids.on_an_edge(*entry)],
        "pools": pools,
    }
    result: Report = plain(found)
    return result


def curve_name(policy: str) -> str:
    """A rule's bare name is the curve of all its settings."""
    return f"{policy}, untuned" if policy in grids.GRIDS else policy


def resamples(count: int) -> Array:
    """Weights [draws, count] for the bootstrap."""
    return np.random.default_rng(0).multinomial(count, [1 / count] * count, _RESAMPLES) * 1.0


def _entry(name: str, swept: Swept, rules: Swept, samples: Array, present: list[int]) -> Report:
    found = _ratios(rules.tally, swept.tally)
    drawn = np.array([_ratios(rules.tally, swept.tally, weights) for weights in samples])
    entry = {
        "name": name,
        "unmet_vs_best_rule": {COMMON[r]: _mean(found[:, r]) for r in present},
        "interval": {COMMON[r]: interval(drawn[:, :, r]) for r in present},
    }
    if len(swept.names) == 1:
        for key, (values,) in zip(("slack", "unmet"), points(swept.tally), strict=True):
            entry[key] = {COMMON[r]: values[:, r].mean() for r in present}
    return entry


def _ratios(rules: Tally, agent: Tally, weights: Array | None = None) -> Array:
    """[pools, resources, slacks]. A lone setting is compared at the slack that it has."""
    (rule_slack, rule_unmet), (slack, unmet) = points(rules, weights), points(agent, weights)
    found = np.empty((*slack.shape[1:], len(SLACKS)))
    for p, r in np.ndindex(slack.shape[1:]):
        theirs, ours = (rule_slack[:, p, r], rule_unmet[:, p, r]), (slack[:, p, r], unmet[:, p, r])
        if len(slack) > 1:
            found[p, r] = ratios(curve_at(*ours), best_at(*theirs))
        else:
            hull = envelope(*theirs)
            found[p, r] = ratios(ours[1], np.interp(ours[0], theirs[0][hull], theirs[1][hull]))
    return found


def _mean(values: Array) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if known.size else math.nan


def interval(drawn: Array) -> Array:
    """The middle 90% of the means of the draws."""
    means = np.array([_mean(np.asarray(each)) for each in drawn])
    if not (means := means[~np.isnan(means)]).size:
        return np.full(2, np.nan)
    bounds: Array = np.quantile(means, [0.05, 0.95], method="nearest")
    return bounds


def _details(workload: Workload, rules: Swept, agents: Sequence[Swept], p: int, r: int) -> Report:
    def measures(tally: Tally) -> tuple[Array, dict[str, Array]]:
        slack, unmet = (values[:, p, r] for values in points(tally))
        ticks = np.maximum(tally.ticks[:, p, r].sum(-1), 1)
        found = {
            "unmet": unmet,
            "changes_per_hour": tally.changes[:, p, r].sum(-1) / ticks * 3600 / workload.step_s,
            "imbalance": tally.unevenness[:, p, r].sum(-1) / ticks,
        }
        if r == MEMORY.row:
            found["oom_events"] = tally.kills[:, p, r].sum(-1)
        return slack, found

    slack, of_rules = measures(rules.tally)
    of_agents = [measures(agent.tally) for agent in agents]
    hull = envelope(slack, unmet := of_rules["unmet"])
    nearest = hull[np.abs(slack[hull, None] - SLACKS).argmin(0)]
    return {
        "agent": {
            key: np.mean([curve_at(own, found[key]) for own, found in of_agents], 0)
            for key in of_rules
        },
        "best_rule": {key: best_at(slack, unmet, values) for key, values in of_rules.items()}
        | {"nearest": [_spelled(rules.names[i], rules.settings[i]) for i in nearest]},
    }


def _curves(
    rules: Swept, references: Swept, named: Mapping[str, Swept], samples: Array, p: int, r: int
) -> Report:
    """Each one's points, with the 90% interval of their unmet demand."""

    def table(swept: Swept) -> Array:
        slack, unmet = (values[:, p, r] for values in points(swept.tally))
        drawn = points(swept.tally, samples.T)[1][:, p, r]
        return np.array([slack, unmet, *np.quantile(drawn, [0.05, 0.95], 1)])

    def hull(of: Array) -> Array:
        return of[:, envelope(*of[:2])]

    tables = {name: table(swept) for name, swept in named.items()}
    tables = {curve_name(name): each[:, curve(each[0])] for name, each in tables.items()}
    tables["best rule"] = hull(of_rules := table(rules))
    for name in dict.fromkeys(rules.names):
        tables[name] = hull(of_rules[:, np.equal(rules.names, name)])
    for name in dict.fromkeys(references.names):
        tables[name] = table(references)[:, np.equal(references.names, name)]
    keys = ("slack", "unmet", "low", "high")
    return {name: dict(zip(keys, each, strict=True)) for name, each in tables.items()}


def _spelled(rule: str, setting: dict[str, float]) -> str:
    """As `--policy` takes it."""
    return f"{rule}:" + ",".join(f"{key}={value:g}" for key, value in setting.items())


def plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [plain(each) for each in value]
    if isinstance(value, float):
        return float(f"{value:.5g}") if math.isfinite(value) else None
    return value
