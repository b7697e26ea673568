"""The learning task: endless episodes on a batch of hosts, a row per instance and resource."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.random import Generator

from evrm.calculator.policy.actions import to_action, to_share
from evrm.calculator.policy.features import (
    FEATURE_SETS,
    HIGH_PRICE,
    LOW_PRICE,
    price_feature,
    remember,
)
from evrm.core.resources import COMMON, Resource
from evrm.core.state import COMMON_LAYOUT, MEMORY_ROW, Array, Ints, Mask, total
from evrm_envs.generate import log_uniform
from evrm_envs.host import Control, Hosts, Outcome
from evrm_envs.workload import Workload

ROOM = (1.0, 12.0)  # pools range from the hosts' mean demand to many times it
_FORESIGHT = np.arange(3)[:, None]


@dataclass(frozen=True)
class Reward:
    """Weights of what an instance pays in a tick, in units of its own mean demand.

    It pays 1 for unmet demand and `price` for unused share. The paper's reward is instead the
    distance of its utilisation from a band, which the price places, plus the host's imbalance.
    """

    kind: Literal["price", "paper"] = "price"
    imbalance: float = 0.02  # times the price, for its term of the variance of utilisation
    change: float = 0.01  # times the root of the price, for each change of share
    lent_change: float = 0.1  # the same with lending, where a share that is off costs less
    kill: float = 2.0


@dataclass(frozen=True)
class Step:
    reward: Array
    counted: Mask  # rows that held a managed instance
    ended: Mask  # rows whose instance has gone
    outcome: Outcome
    price: Array


class Task:
    """`features` is the present observation, [features, hosts, resources, instances]."""

    def __init__(
        self,
        workload: Workload,
        hosts: int,
        control: Control,
        rng: Generator,
        reward: Reward | None = None,
        feature_set: str = "history",
        price: float | None = None,
        endless: bool = True,
        pool: Mapping[str, float] | None = None,
        room: tuple[float, float] = ROOM,
    ) -> None:
        """Without a `price`, each row draws its own. Unless `endless`, no host ever restarts.

        Pools are drawn from `room`, over mean demand, but for the amounts in `pool`.
        """
        self._room = room
        self._rng, self._reward, self._fixed_price = rng, reward or Reward(), price
        self._workload, self._observe = workload, FEATURE_SETS[feature_set].observe
        self.hosts = Hosts(workload, *self._draw_hosts(hosts), control)
        for resource, amount in (pool or {}).items():
            self.hosts.state.pool[:, COMMON.index(Resource(resource))] = amount
        self.price = self._draw_prices(hosts)
        # Episodes end at different times, so that every batch holds instances of all ages.
        self._ends_at = rng.integers(workload.ticks // 8, workload.ticks, hosts)
        self._ends_at += 0 if endless else workload.ticks
        self._look()

    @property
    def unit(self) -> Array:
        return self.hosts.mean + COMMON_LAYOUT.tiny

    @property
    def change_cost(self) -> Array:
        weight = self._reward.lent_change if self.hosts.control.lend_spare else self._reward.change
        return weight * np.sqrt(self.price)

    def hindsight(self) -> Array:
        """What no policy can know, for a critic: the coming demand, as actions, and the rules."""
        hosts, state, workload = self.hosts, self.hosts.state, self._workload
        ticks = (hosts.tick + _FORESIGHT) % workload.ticks
        coming = workload.demand[hosts.source, ticks] + COMMON_LAYOUT.tiny
        coming[0] += hosts.waiting
        log_ratios = [np.log(amount / self.reference) for amount in (*coming, self.unit)]
        actions = to_action(np.array(log_ratios, np.float32))
        room = np.log((state.pool / state.headcount + COMMON_LAYOUT.tiny) / self.unit) / 2
        guarded = hosts.control.guard and not workload.coarse
        seen = np.broadcast_arrays(*actions, room, guarded, workload.coarse, hosts.patience)
        return np.array(seen, np.float32)

    def step(self, action: Array) -> Step:
        hosts, state = self.hosts, self.hosts.state
        proposed = to_share(np.clip(action, -1, 1), self.reference).astype(float)
        remember(hosts.history, proposed, state)
        counted, headcount = state.managed, state.headcount
        outcome = hosts.step(proposed)
        price = self.price.copy()
        reward = -self._cost(outcome, counted, headcount) * counted
        ended = counted & ~state.managed
        if (over := np.flatnonzero(hosts.tick >= self._ends_at)).size:
            hosts.restart(over, *self._draw_hosts(len(over)))
            self.price[over] = self._draw_prices(len(over))
            self._ends_at[over] = hosts.workload.ticks - 1
            ended[over] = True
        self._look()
        return Step(reward, counted, ended, outcome, price)

    def _cost(self, outcome: Outcome, counted: Mask, headcount: Array) -> Array:
        weights, covered = self._reward, outcome.covered
        used = covered / (outcome.share + 1e-9)
        uneven = (used - total(used * counted) / headcount) ** 2
        if weights.kind == "paper":
            middle = 0.65 + 0.25 * price_feature(self.price)
            cost: Array = np.maximum(np.abs(used - middle) - 0.05, 0) + uneven
            return cost
        cost = (outcome.unmet + self.price * (outcome.share - covered)) / self.unit
        cost += weights.imbalance * self.price * uneven
        cost += self.change_cost * outcome.changes
        cost[MEMORY_ROW] += weights.kill * outcome.killed
        return cost

    def _look(self) -> None:
        hosts = self.hosts
        self.features, self.reference = self._observe(hosts.state, hosts.history, self.price)

    def _draw_hosts(self, count: int) -> tuple[Ints, Array]:
        source = self._rng.integers(self._workload.hosts, size=count)
        return source, log_uniform(self._rng, *self._room, (count, len(COMMON), 1))

    def _draw_prices(self, count: int) -> Array:
        shape = (count, len(COMMON), self._workload.instances)
        if self._fixed_price is not None:
            return np.full(shape, self._fixed_price)
        return log_uniform(self._rng, LOW_PRICE, HIGH_PRICE, shape)


def mean_reward(task: Task, act: Callable[[Task], Array], ticks: int) -> float:
    """The return of `act`, as a mean over rows and ticks."""
    return float(np.mean([task.step(act(task)).reward.mean() for _ in range(ticks)]))
