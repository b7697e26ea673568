"""The simulated host as Gymnasium environments.

Observation
    One row for each resource and instance, of the features in `evrm.calculator.policy.features`.
Action
    One number in [-1, 1] a row. The proposed share is last use times exp(0.1 sinh(5.2 a)). It
    passes through the daemon's refinement, so no action is unsafe.
Reward
    For each row, -(unmet demand + price * unused share) / mean demand, less small charges for
    changes, imbalance and OOM kills: see `evrm_envs.task.Reward`.
Info
    One value a row, in the resource's own unit: `share`, `pool`, `price` and `managed`, and after a
    step `demand`, `served`, `unmet`, `slack`, `changes` and `killed`. Rows run over hosts, then
    resources, then instances.
Episode
    A fresh workload and pool, truncated after `ticks`. It never terminates.
Options
    See `evrm_envs.episodes.Episodes`.
Versions
    v0: the first.
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from evrm.core.errors import EvrmError
from evrm.core.state import Array, Mask
from evrm_envs.episodes import BOUND, Episodes, Info


class HostEnv(gymnasium.Env[Array, Array]):
    """One host, one joint decision: all rows in one flat observation, and their mean reward."""

    def __init__(self, render_mode: str | None = None, **options: Any) -> None:
        self.episodes, self.render_mode = Episodes(hosts=1, **options), render_mode
        rows, features = self.episodes.rows, len(self.episodes.feature_names)
        self.observation_space = Box(-BOUND, BOUND, (rows * features,))
        self.action_space = Box(-1.0, 1.0, (rows,))

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Array, Info]:
        super().reset(seed=seed)
        rows, info = self.episodes.begin(self.np_random)
        return rows.ravel(), info

    def step(self, action: Array) -> tuple[Array, float, bool, bool, Info]:
        rows, reward, over, info = self.episodes.step(action)
        return rows.ravel(), float(reward.mean()), False, over, info


class RowsEnv(VectorEnv[Array, Array, Any]):
    """Each row of a batch of hosts as a sub-environment, for an actor that all rows share."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(
        self,
        hosts: int = 8,
        autoreset_mode: AutoresetMode | str = AutoresetMode.SAME_STEP,
        render_mode: str | None = None,
        **options: Any,
    ) -> None:
        self.episodes, self.render_mode = Episodes(hosts=hosts, **options), render_mode
        self._mode, self._over = AutoresetMode(autoreset_mode), False
        if self._mode is AutoresetMode.DISABLED:
            raise EvrmError(
                "rows share their hosts and cannot be reset alone; use AutoresetMode.NEXT_STEP"
            )
        self.metadata = {"autoreset_mode": self._mode}
        self.num_envs = self.episodes.rows
        self.single_observation_space = Box(-BOUND, BOUND, (len(self.episodes.feature_names),))
        self.single_action_space = Box(-1.0, 1.0, (1,))
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Array, Info]:
        super().reset(seed=seed)
        self._over = False
        rows, info = self.episodes.begin(self.np_random)
        return rows, self._masked(info)

    def step(self, actions: Array) -> tuple[Array, Array, Mask, Mask, Info]:
        never = np.zeros(self.num_envs, bool)
        if self._over:
            rows, info = self.reset()
            return rows, np.zeros(self.num_envs), never, never.copy(), info
        rows, reward, self._over, info = self.episodes.step(actions)
        truncated, info = never | self._over, self._masked(info)
        if self._over and self._mode is AutoresetMode.SAME_STEP:
            final = self._masked({"final_obs": rows, "final_info": info})
            rows, info = self.reset()
            info |= final
        return rows, reward, never, truncated, info

    def _masked(self, info: Info) -> Info:
        """Gymnasium says beside each key which sub-environments have it."""
        return info | {f"_{key}": np.ones(self.num_envs, bool) for key in info}


def _rows(num_envs: int = 1, **options: Any) -> RowsEnv:
    """For `gymnasium.make_vec`, whose `num_envs` counts hosts here."""
    options.setdefault("autoreset_mode", AutoresetMode.NEXT_STEP)
    return RowsEnv(options.pop("hosts", num_envs), **options)


gymnasium.register("evrm/Host-v0", "evrm_envs.gym:HostEnv")
gymnasium.register("evrm/Rows-v0", vector_entry_point="evrm_envs.gym:_rows")
