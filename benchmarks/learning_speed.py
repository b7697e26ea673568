"""How fast the simulator runs, and how soon training reaches Stable-Baselines3's return.

    python benchmarks/learning_speed.py simulator
    python benchmarks/learning_speed.py baselines [--seconds 100]

Times are CPU seconds of one thread. Run with OPENBLAS_NUM_THREADS=1.
"""

import argparse
import runpy
import time
from pathlib import Path

import numpy as np

from evrm.calculator.policy.actions import to_share
from evrm.calculator.policy.features import FEATURE_SETS
from evrm.calculator.policy.model import load_model
from evrm_envs.generate import generate
from evrm_envs.host import Control, Hosts
from evrm_envs.task import Task, mean_reward


def simulator():
    """Hosts, refinement and features for all four resources, with guests and churn."""
    for count, instances in ((24, 8), (128, 8), (40, 50), (10, 200)):
        workload = generate(0, count, instances, 400)
        hosts, rates = Hosts(workload, np.arange(count), 3.0, Control()), []
        for _ in range(6):
            began_s = time.process_time()
            for _ in range(64):
                _, reference = FEATURE_SETS["history"].observe(hosts.state, hosts.history, 0.05)
                hosts.step(to_share(np.array(0.4), reference))
            rates.append(64 * count * instances / (time.process_time() - began_s))
        print(f"{count} hosts of {instances}: {np.median(rates[1:]):,.0f} instance-steps a second")


def unseen_return(act):
    task = Task(generate(3000, 12, 8, 400), 12, Control(), np.random.default_rng(0), price=0.05)
    return mean_reward(task, act, 390)


def theirs(seconds, **settings):
    """The best return at five checks along the way, and the time at which it was reached."""
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/stable_baselines.py"))
    agent, spent_s, checks = example["make_agent"](**settings), 0.0, []

    def act(task):
        rows = task.features.reshape(len(task.features), -1).T
        actions = agent.predict(rows, deterministic=True)[0] * settings["reach"]
        return actions.reshape(task.reference.shape)

    for check in range(1, 6):
        while spent_s < seconds * check / 5:
            began_s = time.process_time()
            agent.learn(agent.n_envs * 50, reset_num_timesteps=False)
            spent_s += time.process_time() - began_s
        checks.append((unseen_return(act), spent_s))
    print(
        f"Stable-Baselines3 {settings}:", *(f"{r:.4f} at {s:.0f} s;" for r, s in checks), flush=True
    )
    return max(checks)


def baselines(seconds):
    import torch

    from evrm_agents.recipe import Recipe
    from evrm_agents.training import Trainer

    torch.set_num_threads(1)
    shipped = load_model()
    print(f"Always last use: {unseen_return(lambda task: 0 * task.reference):.4f}")
    print(f"Shipped: {unseen_return(lambda task: shipped.act(task.features)):.4f}")
    goal, their_s = max(theirs(seconds, reach=reach) for reach in (0.5, 0.7))
    # Our rates fall to zero over a run, so each length is a run of its own, set-up included.
    for updates in (150 * 2**doubling for doubling in range(7)):
        began_s = time.process_time()
        trainer = Trainer(
            Recipe(
                updates=updates,
                hosts=8,
                pattern_hosts=0,
                library_hosts=24,
                episode_ticks=600,
                batch_size=512,
            )
        )
        while not trainer.finished:
            trainer.advance()
        our_s, model = time.process_time() - began_s, trainer.model()
        reached = unseen_return(lambda task, model=model: model.act(task.features))
        print(f"EVRM, {updates} updates: {reached:.4f} at {our_s:.1f} s", flush=True)
        if reached >= goal:
            print(f"Reached {goal:.4f} in {our_s / their_s:.2f} of its {their_s:.0f} s")
            return
    print("Not reached")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("what", choices=["simulator", "baselines"])
    parser.add_argument("--seconds", type=float, default=100, help="for each of its two settings")
    options = parser.parse_args()
    simulator() if options.what == "simulator" else baselines(options.seconds)
