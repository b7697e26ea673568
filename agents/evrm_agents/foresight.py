"""Our additions to DDPG for the shares. Both rest on demand not depending on the action.

- `hindsight`: the critic also sees the coming demand, which takes most noise out of its targets.
- `exact_first_step`: what a share costs in its own tick is a known function of that demand, so the
  actor follows its exact gradient, and the critic learns only the rest of the return.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from evrm.calculator.policy.actions import FINE, STRETCH
from evrm_agents.ddpg import DDPG
from evrm_agents.replay import Batch

_CHANGE_WIDTH = 0.1


class Known(NamedTuple):
    """The last columns of a batch's hindsight. Amounts are over the instance's mean demand."""

    price: Tensor
    change_cost: Tensor
    reference: Tensor
    last_share: Tensor
    offered: Tensor
    decided: Tensor  # the share that refinement made of the action

    @classmethod
    def of(cls, batch: Batch) -> "Known":
        return cls(*torch.split(batch.hindsight[:, -len(cls._fields) :], 1, 1))

    def cost(self, share: Tensor) -> Tensor:
        """Unmet demand, unused share, and a smoothed charge for leaving the last share."""
        short = self.offered - share
        moved = ((share - self.last_share) / (_CHANGE_WIDTH * self.last_share + 1e-6)).square()
        return torch.maximum(short, -self.price * short) + self.change_cost * moved / (1 + moved)


class ForesightDDPG(DDPG):
    def actor_loss(self, now: Batch) -> Tensor:
        recipe, known = self.recipe, Known.of(now)
        judged, first = now.first(recipe.critic_batch_size), slice(recipe.critic_batch_size)
        action = self.actor(now.features)
        value = self.values(self.critics[:1], judged, action[first]) * self.scale(judged)
        if recipe.reward == "paper":
            return -(value * judged.counted).mean()
        # `to_share`, in torch.
        grown = torch.exp(STRETCH * action)
        share = known.reference * torch.exp(FINE / 2 * (grown - 1 / grown))
        # Weights that depend on the state alone leave each state's best action where it is. These
        # keep rare large shares and high prices from drowning out the rest.
        with torch.no_grad():
            leverage = share * (grown + 1 / grown) / 2 + 0.1
            weight = now.counted * leverage**-recipe.tempering * known.price.rsqrt()
        gain = (value * weight[first]).mean()
        if not recipe.exact_first_step:
            return -gain
        return (known.cost(share) * weight).mean() - recipe.critic_weight * gain

    def reward(self, now: Batch, later: Batch) -> Tensor:
        if not self.recipe.exact_first_step:
            return now.reward
        own, following = (known.cost(known.decided) for known in map(Known.of, (now, later)))
        return now.reward + own - self.recipe.discount * following

    def scale(self, batch: Batch) -> Tensor | float:
        if self.recipe.reward == "paper":
            return 1.0
        known = Known.of(batch)
        return (0.3 + known.reference + known.offered * self.recipe.hindsight) * known.price.sqrt()

    def hints(self, batch: Batch, action: Tensor) -> list[Tensor]:
        coming = batch.hindsight[:, : -len(Known._fields)]
        return [coming, torch.tanh(8 * (action - coming[:, :1]))] * self.recipe.hindsight
