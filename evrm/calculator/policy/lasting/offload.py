"""The decision on how much memory to move out of each instance in a tick."""

from dataclasses import dataclass

import numpy as np

from evrm.calculator.history import History
from evrm.calculator.policy.lasting.actor import Actor, running_means
from evrm.calculator.policy.levels import named
from evrm.calculator.policy.offload import LARGEST_STEP, harms, in_one_tick
from evrm.core.state import CPU_ROW, MEMORY_ROW, Array, HostState

OFFLOAD_FEATURES = (
    *("slowdown", "comeback", "harm_3", "harm_10", "harm_60", "taken_3", "taken_30"),
    *("left", "fallen_10", "fallen_60", "cold", "cache", "cores", "cores_30", "price"),
)


@dataclass(frozen=True)
class LearnedPace:
    actor: Actor
    tolerance: Array | float

    def offload(self, state: HostState, history: History, tick_s: float) -> Array:
        most, step = (history.kept(f"lasting.{key}")[MEMORY_ROW] for key in ("most", "step"))
        resident = np.fmax(state.resident_bytes, 1)
        most[...] = np.fmax(most, resident + state.offloaded_bytes)
        slowdown, comeback = (each / self.tolerance for each in harms(state))
        left, cores = resident / most, np.log(np.fmax(state.usage[CPU_ROW], 0.01) / 0.2)
        harm = running_means(history, "harm", np.fmin(slowdown + comeback, 100), (3, 10, 60))
        taken = running_means(history, "taken", step, (3, 30))
        fallen = running_means(history, "left", left, (10, 60)) - left
        features = named(("harm_3", "harm_10", "harm_60"), _level(harm))
        features |= named(("taken_3", "taken_30"), 2 * np.sqrt(taken / LARGEST_STEP))
        features |= named(("fallen_10", "fallen_60"), 8 * fallen)
        features |= {
            "slowdown": _level(slowdown),
            "comeback": _level(comeback),
            "left": 4 * left - 2,
            "cold": 2 * state.cold_bytes / resident,
            "cache": 2 * state.cache_bytes / resident,
            "cores": cores / 2,
            "cores_30": cores - running_means(history, "cores", cores, (30,))[0],
        }
        action = self.actor.decide(OFFLOAD_FEATURES, features)
        step[...] = LARGEST_STEP * ((action + 1) / 2) ** 3 * state.offload
        return in_one_tick(step, state, tick_s)


def _level(harm: Array) -> Array:
    level: Array = np.log(harm + 0.02) / 2
    return level
