"""The agent against the best tuned rule, on data that training and tuning never saw.

    python benchmarks/agent_quality.py split TRACES OUT  # fills OUT/bitbrains
    python benchmarks/agent_quality.py run TRACES OUT [--model FILE]... [--case NAME]...

`run` keeps each case's sweeps under OUT, so that another model costs only its own sweep. Empty OUT
after a change to the simulator, the rules or refinement.
"""

import argparse
import hashlib
import json
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np

from evrm.calculator.policy.model import SHIPPED_MODEL, load_model
from evrm_envs.evaluation.report import report
from evrm_envs.evaluation.sweep import Sweeper, Swept
from evrm_envs.evaluation.tally import Tally
from evrm_envs.generate import generate
from evrm_envs.host import Control
from evrm_envs.replay import replay, series_of
from evrm_envs.traces import read_traces

# Of every ten VMs, in the order of their numbers.
SPLITS = {"train": (0, 2, 4, 6, 8), "validation": (1, 5), "test": (3, 7, 9)}
SPLITS["final"] = SPLITS["train"] + SPLITS["validation"]  # once the recipe is chosen


def split(traces, out):
    files = sorted((traces / "bitbrains").iterdir(), key=lambda path: int(path.name.split(".")[0]))
    for name, places in SPLITS.items():
        (folder := out / "bitbrains" / name).mkdir(parents=True, exist_ok=True)
        for index, file in enumerate(files):
            if index % 10 in places:
                shutil.copyfile(file, folder / file.name)


def cases(traces, out):
    def replayed(path):
        return lambda: replay(*series_of(read_traces(path)))

    # Seeds from 1000 to 1999 are for validation, and those from 2000 for the test.
    return {
        "generated": lambda: generate(2000, 6, 8, 1800),
        "bitbrains": replayed(out / "bitbrains/test"),
        "nezha": replayed(traces / "nezha"),
        "docker-stats": replayed(traces / "docker-stats"),
        "autothrottle": replayed(traces / "autothrottle"),
        "programs": replayed(out / "programs.csv"),  # from benchmarks.record_programs
        "2-a-host": lambda: generate(2001, 18, 2, 1200),
        "200-a-host": lambda: generate(2002, 1, 200, 600),
        "guard": lambda: generate(2003, 3, 8, 900),
    }


def kept(path, sweep, *arguments):
    if not path.exists():
        swept = sweep(*arguments)
        np.savez(path, labels=json.dumps([swept.names, swept.settings]), **asdict(swept.tally))
    arrays = dict(np.load(path))
    return Swept(*json.loads(arrays.pop("labels").item()), Tally(**arrays))


def run(name, workload, options):
    out, control = options.out, Control(guard=name == "guard")
    with Sweeper(workload, control, jobs=options.jobs) as sweeper:
        rules = kept(out / f"{name}.rules.npz", sweeper.rules)
        references = kept(out / f"{name}.references.npz", sweeper.references)
    if options.rules_only:
        return
    agents = []
    with Sweeper(
        workload, Control(guard=control.guard, clip_only=options.clip), jobs=options.jobs
    ) as sweeper:
        for path in options.model or [SHIPPED_MODEL]:
            key = hashlib.sha256(path.read_bytes()).hexdigest()[:12] + "-clip" * options.clip
            agents.append(kept(out / f"{name}.{key}.npz", sweeper.agent, load_model(path)))
    found = report(workload, rules, references, agents)
    (out / f"{name}.json").write_text(json.dumps(found, indent=1))
    print(f"{name}: {found['instances']} instances, {found['rule_settings']} rule settings")
    for resource, ratio in found["unmet_vs_best_rule"].items():
        pools = {pool: of[resource]["unmet_vs_best_rule"] for pool, of in found["pools"].items()}
        models = [each[resource] for each in found["by_model"]]
        print(f"  {resource:8} {ratio} {found['interval'][resource]} {pools} models {models}")
    for pool, of in found["pools"].items():
        if memory := of.get("memory"):
            kills = {who: memory[who]["oom_events"] for who in ("agent", "best_rule")}
            print(f"  OOM events, {pool}: {kills}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("action", choices=["split", "run"])
    parser.add_argument("traces", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", type=Path, action="append")
    parser.add_argument("--case", action="append", choices=list(cases(Path(), Path())))
    parser.add_argument("--clip", action="store_true", help="no refinement for the agent")
    parser.add_argument("--rules-only", action="store_true")
    parser.add_argument("--jobs", type=int)
    options = parser.parse_args()
    split(options.traces, options.out)
    if options.action == "run":
        made = cases(options.traces, options.out)
        for name in options.case or made:
            run(name, made[name](), options)


if __name__ == "__main__":
    main()
