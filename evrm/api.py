"""The Python API: give it readings, get allocations. It touches no host."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from evrm.calculator.decision import Decision, Refinement
from evrm.calculator.policies import ModelError, make_policy
from evrm.calculator.refine import refine
from evrm.calculator.state import MEMORY_ROW, History, HostState, Policy
from evrm.errors import EvrmError
from evrm.resources import CLASSES, MEMORY, RESOURCES, Objective, ServiceClass

__all__ = ["Allocation", "Calculator", "EvrmError", "ModelError", "Reading"]

Amounts = Mapping[str, float]  # by resource: cores, bytes, or bytes a second


@dataclass(frozen=True)
class Reading:
    """One instance in one tick. A resource that is absent or NaN in `usage` is never shrunk."""

    name: str
    usage: Amounts
    pressure: Amounts = field(default_factory=dict)  # 0 to 1: the throttle or stall ratio
    limit: Amounts = field(default_factory=dict)  # as its owner set it
    minimum: Amounts = field(default_factory=dict)
    maximum: Amounts = field(default_factory=dict)
    service_class: ServiceClass = "standard"
    balloon: bool = False  # a guest, whose memory ceiling follows its share


@dataclass(frozen=True)
class Allocation:
    """One resource of one instance."""

    share: float  # guaranteed
    ceiling: float  # the cap; inf where there is none
    proposed: float  # what the policy asked for
    reasons: tuple[str, ...]  # the steps of refinement that altered the proposal


class Calculator:
    """The daemon's decision step. It assumes that each allocation is applied before the next."""

    def __init__(
        self,
        pool: Amounts,
        policy: str | Policy = "ddpg",
        *,
        model: Path | str | None = None,
        objective: Objective = "balanced",
        lend_spare: bool = True,
        overcommit: bool = False,
    ) -> None:
        """Only the resources in `pool` are divided."""
        self._pool = np.array(_row(pool, 0.0, "the pool"))
        if not (np.isfinite(self._pool).all() and self._pool.any()):
            raise EvrmError('the pool needs a finite size for some resource, as in {"cpu": 4}')
        path = None if model is None else Path(model)
        self.policy = make_policy(policy, path, objective) if isinstance(policy, str) else policy
        self._settings = Refinement(lend_spare=lend_spare, overcommit=overcommit)
        self._history, self._last = History(1, 0), HostState.empty(1, 0)
        self._slots: dict[str, int] = {}

    def decide(self, readings: Iterable[Reading]) -> dict[str, dict[str, Allocation]]:
        """One tick, taken to be a second. An instance that is not in `readings` has gone."""
        readings = list(readings)
        slots = {reading.name: slot for slot, reading in enumerate(readings)}
        if len(slots) < len(readings):
            raise EvrmError("two readings have the same name; give each instance once")
        sources = [self._slots.get(name, -1) for name in slots]
        state = self._state(readings, sources)
        if sources != list(range(len(self._slots))):
            self._history.rearrange(sources)
        self._slots, self._last = slots, state
        if not readings:
            return {}
        self._history.push(state)
        proposed = self.policy.propose(state, self._history)
        decision = refine(proposed, state, self._history.peak, self._settings)
        state.share, state.ceiling = decision.share, decision.ceiling
        rows = np.flatnonzero(self._pool).tolist()
        return {
            name: {RESOURCES[row]: _allocation(decision, (0, row, slot)) for row in rows}
            for name, slot in slots.items()
        }

    def _state(self, readings: list[Reading], sources: list[int]) -> HostState:
        state, last = HostState.empty(1, len(readings)), self._last
        state.pool[0, :, 0] = self._pool
        state.managed[...] = state.pool > 0
        for slot, (reading, source) in enumerate(zip(readings, sources, strict=True)):
            at, name = (0, slice(None), slot), repr(reading.name)
            if reading.service_class not in CLASSES:
                raise EvrmError(f"the class of {name} must be one of {', '.join(CLASSES)}")
            state.usage[at] = _row(reading.usage, math.nan, f"the usage of {name}")
            state.pressure[at] = np.minimum(_row(reading.pressure, 0, f"the pressure of {name}"), 1)
            state.owner_limit[at] = limit = _row(reading.limit, math.inf, f"the limit of {name}")
            state.minimum[at] = _row(reading.minimum, 0, f"the minimum of {name}")
            state.maximum[at] = _row(reading.maximum, math.inf, f"the maximum of {name}")
            if "memory" not in reading.maximum:
                state.maximum[0, MEMORY, slot] = limit[MEMORY] * (1 if reading.balloon else 2)
            if reading.balloon and limit[MEMORY] == math.inf:
                raise EvrmError(f"{name} has a balloon, so give its size as its memory limit")
            state.rank[at] = CLASSES.index(reading.service_class)
            state.hard_memory[at] = reading.balloon
            if source >= 0:
                state.share[at], state.ceiling[at] = (
                    last.share[0, :, source],
                    last.ceiling[0, :, source],
                )
                growth = state.usage[0, MEMORY, slot] - last.usage[0, MEMORY, source]
                state.growth_bytes_s[at] = np.fmax(growth, 0)
            else:
                state.ceiling[at] = limit
                state.share[at] = np.minimum(limit, self._pool / len(readings))
                if reading.balloon and self._pool[MEMORY]:
                    state.share[0, MEMORY, slot] = limit[MEMORY]
        state.held_bytes = np.nan_to_num(state.ceiling[MEMORY_ROW], posinf=0)
        return state


def _row(amounts: Amounts, default: float, what: str) -> list[float]:
    """In the order of RESOURCES. NaN stands for a value that is not given."""
    row = dict.fromkeys(RESOURCES, default)
    for name, value in amounts.items():
        if name not in row:
            raise EvrmError(f"{what} names {name!r}; the resources are {', '.join(RESOURCES)}")
        try:
            usable = math.isnan(value) or 0 <= value < 2**62 or value == default
        except (TypeError, OverflowError):
            usable = False
        if not usable:
            raise EvrmError(f"{what} has {name}={value!r}; give a finite number, 0 or more")
        row[name] = default if math.isnan(value) else float(value)
    return list(row.values())


def _allocation(decision: Decision, at: tuple[int, int, int]) -> Allocation:
    reasons = tuple(reason.value for reason, _ in decision.share_steps(at))
    amounts = (decision.share, decision.ceiling, decision.proposed)
    share, ceiling, proposed = (float(values[at]) for values in amounts)
    return Allocation(share, ceiling, proposed, reasons)
