"""The training loop: step a few batches of hosts, then learn from replay."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from evrm import __version__
from evrm.calculator.policy.model import Model, write_whole
from evrm.core.errors import EvrmError
from evrm.core.state import Array
from evrm_agents.ddpg import Learner
from evrm_agents.recipe import Recipe
from evrm_agents.replay import Replay
from evrm_envs.generate import generate
from evrm_envs.host import Control
from evrm_envs.patterns import patterns
from evrm_envs.replay import excerpts, replay
from evrm_envs.task import Task

# As evaluated, with the guard, and as the daemon runs by default.
_CONTROLS = (Control(), Control(guard=True), Control(lend_spare=True, guard=True))
_SLEEPY = 0.15  # real hosts have many idle instances, which the benchmarks leave out
_FIRST_TICKS = 16  # in replay before the first update
_PROGRESS_VERSION = 1
_MAX_LIBRARY_SAMPLES = 10_000_000
_MAX_REPLAY_ROWS = 20_000_000


@dataclass(frozen=True)
class Recorded:
    """Demand from traces, as `evrm_envs.replay.series_of` gives it."""

    series: Sequence[Array]
    step_s: float


class Trainer:
    """Call `advance` until `finished`. One seed gives one model, on one kind of machine."""

    def __init__(
        self,
        recipe: Recipe,
        seed: int = 0,
        recorded: Recorded | None = None,
        device: str = "cpu",
        start: Model | None = None,
    ) -> None:
        self.recipe, self.seed, self.device = recipe, seed, _usable(device)
        torch.manual_seed(seed)
        # Evaluation seeds its workloads with plain integers, so it never meets these.
        self._rng = np.random.default_rng([seed, 0x7EA1])
        if recipe.library_hosts * recipe.instances * recipe.episode_ticks > _MAX_LIBRARY_SAMPLES:
            raise EvrmError(
                f"workloads would exceed {_MAX_LIBRARY_SAMPLES:,} samples; lower library_hosts"
            )
        self._recorded = recorded
        self._tasks = self._make_tasks()
        first = self._tasks[0]
        widths = len(first.features), len(first.hindsight())
        rows = sum(task.reference.size for task in self._tasks)
        if rows * recipe.replay_ticks > _MAX_REPLAY_ROWS:
            raise EvrmError(f"replay would exceed {_MAX_REPLAY_ROWS:,} rows; lower replay_ticks")
        self.learner = Learner(recipe, *widths, self.device)
        if start is not None:
            self.learner.start_from(start)
        self._replay = Replay(recipe.replay_ticks, rows, widths, self.device)
        # Most rows explore a little and some a lot, so that states stay near those met in use.
        self._noise = recipe.exploration * self._rng.exponential(size=rows)
        self._ticks, self._first_ticks = 0, _FIRST_TICKS
        self._start = start

    @property
    def finished(self) -> bool:
        return self.learner.updates >= self.recipe.updates

    def advance(self) -> None:
        """One tick on every host, and the updates that go with it."""
        self._collect()
        self._ticks += 1
        if self._ticks >= self._first_ticks:
            self.learner.learn(self._replay)

    def model(self) -> Model:
        traces = len(self._recorded.series) if self._recorded else 0
        about = {"evrm": __version__, "seed": self.seed, "traces": traces}
        about |= {"fine_tuned": self._start is not None, "device": self.device.type}
        return self.learner.model(about | {"recipe": self.recipe.model_dump()})

    def save_progress(self, path: Path) -> None:
        arrays = {name: value.cpu().numpy() for name, value in self.learner.snapshot().items()}
        write_whole(path, save(arrays, {"evrm": self._identity()}))

    def resume(self, path: Path) -> None:
        """Carry on from `save_progress`. Replay is not saved, so it is filled again first."""
        try:
            with safe_open(path, "pt") as file:
                if (file.metadata() or {}).get("evrm") != self._identity():
                    raise ValueError("it is of another recipe, seed or data")
                self.learner.restore({name: file.get_tensor(name) for name in list(file.keys())})
        except (OSError, SafetensorError, ValueError, KeyError, RuntimeError) as error:
            cause = str(error).partition("\n")[0]
            raise EvrmError(
                f"cannot resume from {path} ({cause}); delete it, or choose another --out"
            ) from error
        torch.manual_seed(self.seed + self.learner.updates)
        self._first_ticks = max(self.recipe.replay_ticks // 2, _FIRST_TICKS)

    def _identity(self) -> str:
        """A digest of everything that must be the same for a run to be resumed."""
        digest = hashlib.sha256(f"{self.seed} {self.recipe.model_dump_json()}".encode())
        weights = [weight for weight, _ in self._start.layers] if self._start else []
        for array in (*weights, *(self._recorded.series if self._recorded else ())):
            digest.update(array.tobytes())
        return f"progress {_PROGRESS_VERSION} {digest.hexdigest()}"

    def _collect(self) -> None:
        seen = [task.features.reshape(len(task.features), -1) for task in self._tasks]
        with torch.no_grad():
            features = torch.from_numpy(np.concatenate(seen, 1)).to(self.device)
            actions = self.learner.actor(features.T)[:, 0].cpu().numpy()
        actions = np.clip(actions + self._noise * self._rng.standard_normal(len(actions)), -1, 1)
        if np.isnan(actions).any():
            raise EvrmError("training diverged; lower actor_rate and critic_rate in the recipe")
        starts = np.cumsum([task.reference.size for task in self._tasks])[:-1]
        columns = []
        for task, action in zip(self._tasks, np.split(actions, starts), strict=True):
            before = [task.features, task.hindsight()]
            unit, change_cost = task.unit, task.change_cost
            amounts = [task.reference, task.hosts.state.share]
            action = action.reshape(unit.shape)
            step = task.step(action)
            amounts += [step.outcome.offered, step.outcome.decided]
            counted = step.counted & ~step.ended
            rest = np.array([action, step.reward, counted, step.price, change_cost])
            table = np.concatenate([*before, rest, np.array(amounts) / unit], dtype=np.float32)
            columns.append(table.reshape(len(table), -1))
        self._replay.add(np.concatenate(columns, 1))

    def _make_tasks(self) -> list[Task]:
        recipe, rng, recorded = self.recipe, self._rng, self._recorded
        generated = generate(
            rng, recipe.library_hosts, recipe.instances, recipe.episode_ticks, sleepy=_SLEEPY
        )
        plans = [(generated, recipe.hosts, _CONTROLS[0])]
        plans += [(generated, max(recipe.hosts // 2, 1), control) for control in _CONTROLS[1:]]
        if recipe.pattern_hosts:
            varied = patterns(rng, recipe.library_hosts, recipe.instances, recipe.episode_ticks)
            plans.append((varied, recipe.pattern_hosts, _CONTROLS[0]))
        if recorded is not None:
            count = recipe.library_hosts * recipe.instances
            parts = excerpts(
                recorded.series, rng, count, 2 * recipe.episode_ticks, recipe.trace_variety
            )
            replayed = replay(parts, recorded.step_s, rng, recipe.instances)
            controls = _CONTROLS[:1] if replayed.coarse else _CONTROLS[::2]
            plans += [(replayed, recipe.trace_hosts // len(controls), each) for each in controls]
        return [
            Task(
                workload,
                hosts,
                replace(control, clip_only=recipe.refinement == "clip"),
                rng,
                recipe.reward_weights(),
                recipe.features,
            )
            for workload, hosts, control in plans
        ]


def _usable(name: str) -> torch.device:
    kind, _, index = name.partition(":")
    if name != "cpu" and (kind != "cuda" or not (index or "0").isdecimal()):
        raise EvrmError(f"there is no device {name!r}; choose cpu, cuda or cuda:N")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise EvrmError(f"torch finds no {name} device here; use --device cpu")
    return torch.device(f"{kind}:{int(index)}" if index else kind)
