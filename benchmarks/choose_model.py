"""Put a model together from trained ones: for each decision, the actor with the best validation score.

python -m benchmarks.choose_model OUT FILE... [--only shares reserve]
"""

import argparse
from dataclasses import replace
from pathlib import Path

from evrm.calculator.policy.lasting.decisions import DECISIONS
from evrm.calculator.policy.model import load_model


def choose(models, decisions):
    def best(actors):
        scored = [actor for actor in actors if actor and "validation" in actor.about]
        return max(scored, key=lambda actor: actor.about["validation"])

    lasting = {
        name: best(model.lasting.get(name) for model in models)
        for name in DECISIONS
        if name in decisions
    }
    return replace(best(models), lasting=lasting)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--only", nargs="+", choices=["shares", *DECISIONS], default=DECISIONS)
    options = parser.parse_args()
    model = choose([load_model(path) for path in options.files], options.only)
    model.save(options.out)
    for name, actor in {"shares": model, **model.lasting}.items():
        print(f"{name}: seed {actor.about['seed']}, validation {actor.about['validation']:.4f}")


if __name__ == "__main__":
    main()
