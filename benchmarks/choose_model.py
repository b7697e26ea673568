"""Put a model together: for each decision, the trained actor with the best validation score.

python -m benchmarks.choose_model OUT FILE...

The shipped actor of the shares stays, unless another beats it by the margin that fine-tuning asks.
"""

import argparse
from pathlib import Path

from evrm.calculator.policy.lasting.decisions import DECISIONS
from evrm.calculator.policy.model import load_model
from evrm_agents.finetune import Verdict
from evrm_agents.validation import validation_score


def best(actors):
    scored = [actor for actor in actors if actor and "validation" in actor.about]
    return max(scored, key=lambda actor: actor.about["validation"], default=None)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    options = parser.parse_args()
    model, trained = load_model(), [load_model(path) for path in options.files]
    chosen = {name: best(each.lasting.get(name) for each in trained) for name in DECISIONS}
    if shares := best(trained):
        verdict = Verdict(-validation_score("shares", model), -shares.about["validation"])
        print(f"shares: a cost of {verdict.tuned:.4f}, against {verdict.current:.4f} now")
        chosen["shares"] = shares if verdict.better else None
    for name, actor in chosen.items():
        if actor:
            print(f"{name}: seed {actor.about['seed']}, validation {actor.about['validation']:.4f}")
            model = model.with_actor(actor)
    model.save(options.out)


if __name__ == "__main__":
    main()
