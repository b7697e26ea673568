"""One policy's figure over each other's, round by round, from a folder of `evrm bench` results.

python -m benchmarks.paired DIR SCENARIO POLICY FIGURE...
"""

import sys
from collections import defaultdict
from pathlib import Path

from evrm_bench.results import load_runs
from evrm_bench.statistics import spread


def main(folder, scenario, policy, *figures):
    for figure in figures:
        found = defaultdict(dict)
        for run in load_runs(Path(folder)):
            if run.setting.scenario == scenario and figure in run.figures and not run.problem:
                found[run.policy][run.round] = run.figures[figure]
        if not (ours := found.pop(policy, None)):
            sys.exit(f"{folder} has no {figure} of {policy} in {scenario}")
        for other, theirs in found.items():
            ratios = [ours[number] / theirs[number] for number in ours.keys() & theirs.keys()]
            text = "{median:.2f} ({low:.2f}-{high:.2f})".format(**spread(ratios))
            print(f"{figure} over {other}: {text} in {len(ratios)} rounds")


if __name__ == "__main__":
    main(*sys.argv[1:])
