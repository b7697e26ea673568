"""The simulated host as Gymnasium environments.

Observation
    One row for each resource and instance, of the features in `evrm.calculator.policy.features`.
Action
    One number in [-1, 1] a row. The proposed share is last use times exp(0.1 sinh(5.2 a)). It
    passes through the daemon's refinement, so no action is unsafe.
Reward
    For each row, -(unmet demand + price * unused share) / mean demand, less small charges for
    changes, imbalance and OOM kills: see `evrm_envs.task.Reward`.
Episode
    A fresh generated workload and pool, truncated after `ticks`. It never terminates.
Versions
    v0: the first.
"""

from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.random import Generator

from evrm.calculator.policy.actor import PRICES
from evrm.calculator.policy.features import FEATURE_SETS
from evrm.core.resources import COMMON
from evrm.core.state import Array, Mask
from evrm_envs.generate import generate
from evrm_envs.host import Control
from evrm_envs.task import Task

_FEATURES = len(FEATURE_SETS["history"].names)
_BOUND = 10.0
Info = dict[str, Any]


@dataclass
class _Episodes:
    hosts: int = 1
    instances: int = 4
    ticks: int = 600
    price: float | None = PRICES["balanced"]  # None draws one for each row
    lend_spare: bool = False
    guard: bool = False

    @property
    def rows(self) -> int:
        return self.hosts * len(COMMON) * self.instances

    def begin(self, rng: Generator) -> Array:
        workload = generate(rng, self.hosts, self.instances, max(self.ticks + 1, 8), churn=0)
        control = Control(self.lend_spare, self.guard)
        self.task = Task(workload, self.hosts, control, rng, price=self.price, endless=False)
        self._left = self.ticks
        return self._rows()

    def step(self, action: Array) -> tuple[Array, Array, bool]:
        reward = self.task.step(np.reshape(action, self.task.reference.shape)).reward
        self._left -= 1
        return self._rows(), reward.ravel(), self._left <= 0

    def _rows(self) -> Array:
        rows = self.task.features.reshape(_FEATURES, -1).T
        return np.clip(rows, -_BOUND, _BOUND, out=np.empty(rows.shape, np.float32))


class HostEnv(gymnasium.Env[Array, Array]):
    """One host, one joint decision: all rows in one flat observation, and their mean reward."""

    def __init__(self, **options: Any) -> None:
        self.episodes = _Episodes(hosts=1, **options)
        self.observation_space = Box(-_BOUND, _BOUND, (self.episodes.rows * _FEATURES,))
        self.action_space = Box(-1.0, 1.0, (self.episodes.rows,))

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Array, Info]:
        super().reset(seed=seed)
        return self.episodes.begin(self.np_random).ravel(), {}

    def step(self, action: Array) -> tuple[Array, float, bool, bool, Info]:
        rows, reward, over = self.episodes.step(action)
        return rows.ravel(), float(reward.mean()), False, over, {}


class RowsEnv(VectorEnv[Array, Array, Any]):
    """Each row of a batch of hosts as a sub-environment, for an actor that all rows share."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(self, hosts: int = 8, **options: Any) -> None:
        self.episodes = _Episodes(hosts=hosts, **options)
        self.num_envs = self.episodes.rows
        self.single_observation_space = Box(-_BOUND, _BOUND, (_FEATURES,))
        self.single_action_space = Box(-1.0, 1.0, (1,))
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Array, Info]:
        super().reset(seed=seed)
        return self.episodes.begin(self.np_random), {}

    def step(self, actions: Array) -> tuple[Array, Array, Mask, Mask, Info]:
        rows, reward, over = self.episodes.step(actions)
        truncated, info = np.full(self.num_envs, over), {}
        if over:
            info = {"final_obs": rows, "_final_obs": truncated}
            rows = self.episodes.begin(self.np_random)
        return rows, reward, np.zeros_like(truncated), truncated, info


gymnasium.register("evrm/Host-v0", "evrm_envs.gym:HostEnv")
