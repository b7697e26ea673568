"""DDPG, with one actor and one critic shared by all instances and resources.

Two settings depart from plain DDPG. Both rest on demand not depending on the action:

- `hindsight`: the critic also sees the coming demand, which takes most noise out of its targets.
- `exact_first_step`: what a share costs in its own tick is a known function of that demand, so the
  actor follows its exact gradient, and the critic learns only the rest of the return.
"""

import copy
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from evrm.calculator.policy.actions import FINE, STRETCH
from evrm.calculator.policy.features import FEATURE_SETS, unsqueezed
from evrm.calculator.policy.model import MARGIN, MOST_LOGIT, Model
from evrm_agents.recipe import Recipe
from evrm_agents.replay import Batch, Replay

_WARM_UP = 0.02  # the part of training over which learning rates rise
_CHANGE_WIDTH = 0.1
_FIRST_LOGIT = -4.0
_ROUNDS_BEFORE_GRAPH = 3


def perceptron(
    inputs: int, hidden: tuple[int, ...], activation: type[nn.Module], outputs: int = 1
) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, after in pairwise((inputs, *hidden)):
        layers += [nn.Linear(before, after), activation()]
    last = nn.Linear(hidden[-1], outputs)
    nn.init.uniform_(last.weight, -3e-3, 3e-3)
    nn.init.zeros_(last.bias)
    return nn.Sequential(*layers, last)


class Actor(nn.Module):
    """`Model.act`, in torch. Untrained, it asks for the last use."""

    def __init__(self, features: int, hidden: tuple[int, ...], amounts: int) -> None:
        super().__init__()
        self._amounts = amounts
        self.layers = perceptron(features, hidden, nn.ReLU, 1 + amounts)
        nn.init.constant_(self.linears[-1].bias[1:], _FIRST_LOGIT)

    @property
    def linears(self) -> list[nn.Linear]:
        return [layer for layer in self.layers if isinstance(layer, nn.Linear)]

    def forward(self, features: Tensor) -> Tensor:
        outputs = self.layers(features)
        margin = torch.tanh(outputs[:, :1])
        if not self._amounts:
            return margin
        weights = outputs[:, 1:].clamp(-MOST_LOGIT, MOST_LOGIT).exp()
        amounts = unsqueezed(features[:, : self._amounts])
        blend = (weights * amounts).sum(1, keepdim=True) / (1 + weights.sum(1, keepdim=True))
        stretched = blend / FINE + torch.sinh(STRETCH * MARGIN * margin)
        return (torch.asinh(stretched) / STRETCH).clamp(-1, 1)


def own_tick_cost(share: Tensor, batch: Batch) -> Tensor:
    """Unmet demand, unused share, and a smoothed charge for leaving the last share."""
    short = batch.offered - share
    moved = ((share - batch.last_share) / (_CHANGE_WIDTH * batch.last_share + 1e-6)).square()
    return torch.maximum(short, -batch.price * short) + batch.change_cost * moved / (1 + moved)


class Learner(nn.Module):
    def __init__(self, recipe: Recipe, features: int, hindsight: int, device: torch.device) -> None:
        super().__init__()
        self.recipe = recipe
        amounts = FEATURE_SETS[recipe.features].amounts * recipe.blend
        self.actor = Actor(features, recipe.actor_layers, amounts)
        inputs = features + 1 + (hindsight + 1) * recipe.hindsight
        self.critics = nn.ModuleList(
            perceptron(inputs, recipe.critic_layers, nn.SiLU)
            for _ in range(1 + recipe.twin_critics)
        )
        self.target_actor = copy.deepcopy(self.actor).requires_grad_(False)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self.to(device)
        self._on_gpu = device.type == "cuda"
        self._rates = torch.zeros(2, device=device)
        self.optimisers = [
            torch.optim.AdamW(
                part.parameters(),
                lr=rate,
                betas=(0.9, 0.99),
                weight_decay=recipe.weight_decay,
                fused=True,
                capturable=self._on_gpu,
            )
            for part, rate in zip((self.actor, self.critics), self._rates, strict=True)
        ]
        self._graph: torch.cuda.CUDAGraph | None = None
        self._rounds = 0
        self._actor_weights = list(self.actor.parameters())
        self._weights = [*self._actor_weights, *self.critics.parameters()]
        self._targets = [*self.target_actor.parameters(), *self.target_critics.parameters()]
        self.updates = 0

    def learn(self, replay: Replay) -> None:
        """One tick's updates. A GPU would mostly wait for Python, so there they run as a graph."""
        recipe = self.recipe
        done = (self.updates + 1) / recipe.updates
        schedule = min(done / _WARM_UP, 1 - done)
        self._rates.copy_(torch.tensor([recipe.actor_rate, recipe.critic_rate]) * schedule)
        self.updates += recipe.updates_per_tick
        self._rounds += 1

        def updates() -> None:
            for index in range(recipe.updates_per_tick):
                now, later = replay.sample(recipe.batch_size, recipe.critic_batch_size)
                self._update(now, later, index % recipe.actor_delay == 0)

        if self._on_gpu and self._rounds == _ROUNDS_BEFORE_GRAPH:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                updates()
        if self._graph is None:
            updates()
        else:
            self._graph.replay()

    def _update(self, now: Batch, later: Batch, with_actor: bool) -> None:
        """`later` follows the first rows of `now`, and only those meet the critic."""
        recipe = self.recipe
        actor_optimiser, critic_optimiser = self.optimisers
        judged = Batch(*(column[: len(later.price)] for column in now))
        critic_optimiser.zero_grad()
        self._critic_loss(judged, later).backward()  # type: ignore[no-untyped-call]
        critic_optimiser.step()
        if with_actor:
            actor_optimiser.zero_grad()
            self._actor_loss(now, judged).backward(inputs=self._actor_weights)  # type: ignore[no-untyped-call]
            actor_optimiser.step()
            with torch.no_grad():
                torch._foreach_lerp_(self._targets, self._weights, recipe.target_rate)  # type: ignore[arg-type]

    def _critic_loss(self, now: Batch, later: Batch) -> Tensor:
        recipe, scale = self.recipe, self._scale(now)
        with torch.no_grad():
            action = self.target_actor(later.features)
            if recipe.target_smoothing:
                noise = torch.randn_like(action).clamp(-2.5, 2.5) * recipe.target_smoothing
                action = (action + noise).clamp(-1, 1)
            future = self._values(self.target_critics, later, action).amin(1, keepdim=True)
            target = now.reward + recipe.discount * future * self._scale(later)
            if recipe.exact_first_step:
                target += own_tick_cost(now.decided, now)
                target -= recipe.discount * own_tick_cost(later.decided, later)
        values = self._values(self.critics, now, now.action)
        errors = nn.functional.huber_loss(values, (target / scale).expand_as(values), "none", 3.0)
        return (errors * now.counted).mean()

    def _actor_loss(self, now: Batch, judged: Batch) -> Tensor:
        recipe, first = self.recipe, slice(len(judged.price))
        action = self.actor(now.features)
        value = self._values(self.critics[:1], judged, action[first]) * self._scale(judged)
        if recipe.reward == "paper":
            return -(value * judged.counted).mean()
        # `to_share`, in torch.
        grown = torch.exp(STRETCH * action)
        share = now.reference * torch.exp(FINE / 2 * (grown - 1 / grown))
        # Weights that depend on the state alone leave each state's best action where it is. These
        # keep rare large shares and high prices from drowning out the rest.
        with torch.no_grad():
            leverage = share * (grown + 1 / grown) / 2 + 0.1
            weight = now.counted * leverage**-recipe.tempering * now.price.rsqrt()
        gain = (value * weight[first]).mean()
        if not recipe.exact_first_step:
            return -gain
        return (own_tick_cost(share, now) * weight).mean() - recipe.critic_weight * gain

    def _values(self, critics: nn.ModuleList, batch: Batch, action: Tensor) -> Tensor:
        inputs = [batch.features, 3 * action]
        if self.recipe.hindsight:
            inputs += [batch.hindsight, torch.tanh(8 * (action - batch.hindsight[:, :1]))]
        joined = torch.cat(inputs, 1)
        return torch.cat([critic(joined) for critic in critics], 1)

    def _scale(self, batch: Batch) -> Tensor:
        """The rough size of a state's return. Critics give values as multiples of it."""
        if self.recipe.reward == "paper":
            return torch.ones_like(batch.price)
        size = 0.3 + batch.reference + batch.offered * self.recipe.hindsight
        return size * batch.price.sqrt()

    def start_from(self, model: Model) -> None:
        for actor in (self.actor, self.target_actor):
            for linear, (weight, bias) in zip(actor.linears, model.layers, strict=True):
                linear.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})

    def snapshot(self) -> dict[str, Tensor]:
        """Networks, optimiser moments and the count of updates."""
        tensors = {**self.state_dict(), "updates": torch.tensor([self.updates])}
        for prefix, weights, optimiser in self._optimised():
            tensors |= {prefix + key: value for key, value in optimiser.state[weights].items()}
        return tensors

    def restore(self, tensors: dict[str, Tensor]) -> None:
        self.load_state_dict({name: tensors[name] for name in self.state_dict()})
        self.updates = int(tensors["updates"])
        for prefix, weights, optimiser in self._optimised():
            optimiser.state[weights] = {
                name.removeprefix(prefix): value.to(weights.device, copy=True)
                for name, value in tensors.items()
                if name.startswith(prefix)
            }

    def _optimised(self) -> Iterator[tuple[str, Tensor, torch.optim.Optimizer]]:
        for part, optimiser in enumerate(self.optimisers):
            for index, weights in enumerate(optimiser.param_groups[0]["params"]):
                yield f"optimiser.{part}.{index}.", weights, optimiser

    def model(self, about: dict[str, Any]) -> Model:
        arrays = [weights.detach().cpu().numpy().copy() for weights in self._actor_weights]
        return Model(
            self.recipe.features, tuple(zip(arrays[::2], arrays[1::2], strict=True)), about
        )
