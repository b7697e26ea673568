"""Policies by name."""

import math
from collections.abc import Callable
from inspect import signature
from pathlib import Path

from evrm.calculator.policy.actor import PRICES, Agent
from evrm.calculator.policy.model import ModelError, load_model
from evrm.calculator.policy.offload import Pace, Senpai
from evrm.calculator.policy.protocol import Policy
from evrm.calculator.policy.rules import Constant, Deviation, Peak, Static, Threshold
from evrm.calculator.policy.rules_latency import Heracles, Parties, SteeringRule
from evrm.calculator.policy.rules_peers import Autopilot, Captain, Mom, Proxmox, Vpa
from evrm.core.errors import EvrmError
from evrm.core.resources import Objective

__all__ = ["POLICIES", "RULES", "ModelError", "Threshold", "make_policy"]

RULES: dict[str, Callable[..., Policy]] = {
    rule.name: rule
    for rule in (
        Threshold,
        Static,
        Constant,
        Peak,
        Deviation,
        Vpa,
        Autopilot,
        Captain,
        Mom,
        Proxmox,
        Pace,
        Senpai,
        SteeringRule,
        Heracles,
        Parties,
    )
}
POLICIES = ("ddpg", *RULES)
_LARGEST_PARAMETER = 1e6


def make_policy(
    name: str = "ddpg", model: Path | None = None, objective: Objective = "balanced"
) -> Policy:
    """The policy `name`, or `name:key=value,...`. Raises ModelError for an unusable model."""
    name, _, settings = name.partition(":")
    if name == "ddpg":
        if objective not in PRICES:
            raise EvrmError(f"there is no objective {objective!r}; choose {', '.join(PRICES)}")
        price = _parameters(name, settings, ["price"]).get("price", PRICES[objective])
        if price == 0:
            raise EvrmError("the price of ddpg must be above 0; try ddpg:price=0.05")
        return Agent(load_model(model), price)
    if name not in RULES:
        raise EvrmError(f"there is no policy {name!r}; choose one of {', '.join(POLICIES)}")
    return RULES[name](**_parameters(name, settings, list(signature(RULES[name]).parameters)))


def _parameters(name: str, settings: str, known: list[str]) -> dict[str, float]:
    parameters = {}
    for setting in filter(None, settings.split(",")):
        key, _, text = (part.strip() for part in setting.partition("="))
        if key not in known:
            raise EvrmError(f"policy {name} has no parameter {key!r}; it has {', '.join(known)}")
        try:
            parameters[key] = float(text)
        except ValueError:
            parameters[key] = math.nan
        if not 0 <= parameters[key] <= _LARGEST_PARAMETER:
            raise EvrmError(
                f"{key} of policy {name} is {text!r}; give a number from 0 to a million, "
                f"as in {name}:{key}=0.5"
            )
    return parameters
