"""Train Stable-Baselines3's DDPG on EVRM's simulated hosts.

    pip install ".[train]" stable-baselines3
    python examples/stable_baselines.py

For one flat action over a fixed number of instances, no adapter is needed:
`DDPG("MlpPolicy", gymnasium.make("evrm_envs.gym:evrm/Host-v0"))`. One actor shared by all
instances and resources, as here, learns far sooner.
"""

import numpy as np
from stable_baselines3 import DDPG
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.vec_env import VecEnv, VecMonitor

from evrm_envs.gym import RowsEnv


class Rows(VecEnv):
    """Stable-Baselines3 has a vector interface of its own."""

    def __init__(self, env, reach):
        self.env, self.reach = env, reach
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)

    def reset(self):
        rows, _ = self.env.reset(seed=self._seeds[0])
        self._reset_seeds()  # or every reset would give the same workload
        return rows

    def step_async(self, actions):
        self.actions = actions * self.reach

    def step_wait(self):
        rows, rewards, _, truncated, info = self.env.step(self.actions)
        infos = [
            {"terminal_observation": row, "TimeLimit.truncated": True}
            for row in info.get("final_obs", [])
        ]
        return rows, rewards, truncated, infos or [{} for _ in rows]

    def get_attr(self, attr_name, indices=None):
        return [getattr(self.env, attr_name)] * self.num_envs

    def env_is_wrapped(self, wrapper_class, indices=None):
        return [False] * self.num_envs

    def close(self):
        self.env.close()

    set_attr = env_method = None  # DDPG uses neither


class Noise(ActionNoise):
    def __call__(self):
        return np.random.normal(0, 0.1, 1)


def make_agent(hosts=8, ticks=600, seed=0, reach=0.5, **settings):
    """Its actions are scaled by `reach`: random ones over the whole range teach it little."""
    env = VecMonitor(Rows(RowsEnv(hosts, instances=8, ticks=ticks), reach))
    defaults = {
        "gamma": 0.6,
        "batch_size": 512,
        "gradient_steps": 4,
        "buffer_size": 200_000,
        "learning_starts": 16 * env.num_envs,
        "action_noise": Noise(),
        "policy_kwargs": {"net_arch": {"pi": [128, 64, 64], "qf": [64, 64]}},
    }
    return DDPG("MlpPolicy", env, seed=seed, device="cpu", **defaults | settings)


if __name__ == "__main__":
    agent = make_agent(verbose=1)
    agent.learn(agent.n_envs * 3000, log_interval=agent.n_envs)
