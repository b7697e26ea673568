"""What a lasting decision is learned on, and what it is paid for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from numpy.random import Generator

from evrm.calculator.policy.protocol import Policy, proposal
from evrm.core.state import Array, Mask
from evrm_envs.host import Control, Hosts, Outcome
from evrm_envs.workload import Workload


@dataclass(frozen=True)
class Score:
    """One step of every instance, [hosts, 1, instances]."""

    harm: Array  # missed targets, stalls or unserved work
    spent: Array  # what is reserved or withheld to avoid that
    reward: Array
    counted: Mask
    # The same return, paid at other times so that it is easier to learn from. For training alone.
    shaped: Array | None = None


@dataclass(frozen=True)
class Problem:
    workload: Callable[[Generator, int, int], Workload]  # from hosts and ticks
    control: Control
    room: tuple[float, float]  # the range of pools, over mean demand
    play: Callable[[Hosts, Policy, Array], Score]  # one step, at these prices
    hindsight: Callable[[Hosts], Sequence[Array]]  # what only a critic may know
    harm: str
    spent: str
    rules: Mapping[str, Mapping[str, Sequence[float]]]  # each with the values to try
    ticks_a_step: int = 1
    in_logs: bool = False  # `spent` is a logarithm, so its mean is a geometric one


def step(hosts: Hosts, policy: Policy) -> Outcome:
    return hosts.step(proposal(policy, hosts.state, hosts.history), policy)
