"""Who makes each lasting decision: the policy itself, an actor that it holds, or else the rule."""

from collections.abc import Mapping

import numpy as np

from evrm.calculator.history import History
from evrm.calculator.latency.keeper import Keeper
from evrm.calculator.policy.lasting.actor import Actor
from evrm.calculator.policy.lasting.ask import ASK_FEATURES, ask
from evrm.calculator.policy.lasting.offload import OFFLOAD_FEATURES, LearnedPace
from evrm.calculator.policy.lasting.targets import (
    BUDGET_FEATURES,
    RESERVE_FEATURES,
    LearnedSteering,
)
from evrm.calculator.policy.offload import Offloader, Pace
from evrm.core.state import Array, HostState

# Each with its actor's inputs, in their order. Those of a release never change.
DECISIONS: dict[str, tuple[str, ...]] = {
    "reserve": RESERVE_FEATURES,
    "budget": BUDGET_FEATURES,
    "offload": OFFLOAD_FEATURES,
    "ask": ASK_FEATURES,
}


def actors_of(policy: object) -> Mapping[str, Actor]:
    return getattr(policy, "lasting_actors", None) or {}


def keeper_of(policy: object) -> Keeper:
    if isinstance(policy, Keeper):
        return policy
    actors = actors_of(policy)
    return LearnedSteering(reserve=actors.get("reserve"), budget=actors.get("budget"))


def offloader_of(policy: object, pace: Pace) -> Offloader:
    if isinstance(policy, Offloader):
        return policy
    actor = actors_of(policy).get("offload")
    return LearnedPace(actor, pace.tolerance) if actor else pace


def with_asks(policy: object, proposed: Array, state: HostState, history: History) -> Array:
    """`proposed`, with an actor's asks for the CPU of instances whose writes are rationed."""
    actor = actors_of(policy).get("ask")
    if not (actor and state.rationed.any()):
        return proposed
    return np.where(state.rationed & state.layout.is_cpu, ask(actor, state, history), proposed)
