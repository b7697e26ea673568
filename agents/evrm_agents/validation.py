"""The score by which models are chosen: the mean reward on fixed hosts that training never plays.

Higher is better. Scores of different decisions cannot be compared.
"""

from functools import cache

import numpy as np

from evrm.calculator.policy.model import Model
from evrm_envs.evaluation.tally import priced_cost
from evrm_envs.generate import generate
from evrm_envs.lasting.judge import VALIDATION_SEED, Judge
from evrm_envs.patterns import patterns
from evrm_envs.workload import Workload

_HOSTS, _INSTANCES, _TICKS = 8, 8, 500


@cache
def _workloads() -> tuple[Workload, Workload]:
    rng = np.random.default_rng(VALIDATION_SEED)
    return generate(rng, _HOSTS, _INSTANCES, _TICKS), patterns(rng, _HOSTS, _INSTANCES, _TICKS)


def validation_score(decision: str, actor: Model) -> float:
    if decision == "shares":
        return -float(np.mean([priced_cost(actor, workload) for workload in _workloads()]))
    return float(Judge(decision).actor(actor.act).reward.mean())
