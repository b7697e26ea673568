"""The updates that go with one tick of experience."""

import torch

from evrm_agents.ddpg import DDPG
from evrm_agents.replay import Replay

_WARM_UP = 0.02  # the part of training over which learning rates rise
_ROUNDS_BEFORE_GRAPH = 3


class Rounds:
    """A GPU would mostly wait for Python, so there a round is recorded once and then replayed."""

    def __init__(self, learner: DDPG, replay: Replay) -> None:
        self._learner, self._replay = learner, replay
        self._graph: torch.cuda.CUDAGraph | None = None
        self._count = 0

    def run(self) -> None:
        learner, recipe = self._learner, self._learner.recipe
        done = (learner.updates + 1) / recipe.updates
        schedule = min(done / _WARM_UP, 1 - done)
        learner.rates.copy_(torch.tensor([recipe.actor_rate, recipe.critic_rate]) * schedule)
        learner.updates += recipe.updates_per_tick
        self._count += 1
        if learner.rates.is_cuda and self._count == _ROUNDS_BEFORE_GRAPH:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                self._updates()
        if self._graph is None:
            self._updates()
        else:
            self._graph.replay()

    def _updates(self) -> None:
        recipe = self._learner.recipe
        for index in range(recipe.updates_per_tick):
            now, later = self._replay.sample(recipe.batch_size, recipe.critic_batch_size)
            self._learner.update(now, later, index % recipe.actor_delay == 0)
