"""From sweeps to the figures that `evrm eval` prints."""

import math
from collections.abc import Sequence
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


def report(workload: Workload, rules: Swept, references: Swept, agents: Sequence[Swept]) -> Report:
    """Plain data. `agents` are models of one recipe, such as its seeds; their figures are averaged.

    A ratio is None where the agent cannot reach a slack that a rule reaches, or no rule does.
    """
    present = np.flatnonzero(rules.tally.demand[0].any((0, 2))).tolist()
    each = np.array([_ratios(rules.tally, agent.tally) for agent in agents])
    rng, count = np.random.default_rng(0), rules.tally.demand.shape[-1]
    resamples = rng.multinomial(count, [1 / count] * count, _RESAMPLES).astype(float)
    drawn = np.array(
        [
            _ratios(rules.tally, agent.tally, weights)
            for agent, weights in zip(cycle(agents), resamples)
        ]
    )
    pools = {
        pool: {
            COMMON[r]: {
                "unmet_vs_best_rule": _mean(each[:, p, r]),
                "interval": _interval(drawn[:, p, r]),
                **_details(workload, rules, references, agents, p, r),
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
        "interval": {COMMON[r]: _interval(drawn[:, :, r]) for r in present},
        "by_model": [{COMMON[r]: _mean(one[:, r]) for r in present} for one in each],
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
    plain: Report = _plain(found)
    return plain


def _ratios(rules: Tally, agent: Tally, weights: Array | None = None) -> Array:
    """[pools, resources, slacks]"""
    (rule_slack, rule_unmet), (slack, unmet) = points(rules, weights), points(agent, weights)
    found = np.empty((*slack.shape[1:], len(SLACKS)))
    for p, r in np.ndindex(slack.shape[1:]):
        best = best_at(rule_slack[:, p, r], rule_unmet[:, p, r])
        found[p, r] = ratios(curve_at(slack[:, p, r], unmet[:, p, r]), best)
    return found


def _mean(values: Array) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if known.size else math.nan


def _interval(drawn: Array) -> Array:
    """The middle 90% over resampled instances and models."""
    means = np.array([_mean(each) for each in drawn])
    if not (means := means[~np.isnan(means)]).size:
        return np.full(2, np.nan)
    bounds: Array = np.quantile(means, [0.05, 0.95], method="nearest")
    return bounds


def _details(
    workload: Workload, rules: Swept, references: Swept, agents: Sequence[Swept], p: int, r: int
) -> Report:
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
    unmet, names = of_rules["unmet"], np.array(rules.names)
    hull = envelope(slack, unmet)
    nearest = hull[np.abs(slack[hull, None] - SLACKS).argmin(0)]
    agent_slack, of_agent = of_agents[0]
    swept = curve(agent_slack)
    curves = {
        "ddpg": (agent_slack[swept], of_agent["unmet"][swept]),
        "best rule": (slack[hull], unmet[hull]),
    }
    for name in dict.fromkeys(rules.names):
        own_slack, own_unmet = slack[names == name], unmet[names == name]
        own = envelope(own_slack, own_unmet)
        curves[name] = (own_slack[own], own_unmet[own])
    reference_slack, of_references = measures(references.tally)
    for name in dict.fromkeys(references.names):
        own = np.flatnonzero(np.array(references.names) == name)
        curves[name] = (reference_slack[own], of_references["unmet"][own])
    return {
        "agent": {
            key: np.mean([curve_at(own, found[key]) for own, found in of_agents], 0)
            for key in of_rules
        },
        "best_rule": {key: best_at(slack, unmet, values) for key, values in of_rules.items()}
        | {"nearest": [_spelled(rules.names[i], rules.settings[i]) for i in nearest]},
        "curves": {name: {"slack": x, "unmet": y} for name, (x, y) in curves.items()},
    }


def _spelled(rule: str, setting: dict[str, float]) -> str:
    """As `--policy` takes it."""
    return f"{rule}:" + ",".join(f"{key}={value:g}" for key, value in setting.items())


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [_plain(each) for each in value]
    if isinstance(value, float):
        return float(f"{value:.5g}") if math.isfinite(value) else None
    return value
