"""One policy's figure over each other's, round by round, from a folder of `evrm bench` results.

python -m benchmarks.paired DIR POLICY FIGURE...
"""

import sys
from collections import defaultdict
from pathlib import Path

from evrm_bench.results import load_runs
from evrm_bench.statistics import spread


def main(folder, policy, *figures):
    for figure in figures:
        found = defaultdict(dict)
        for run in load_runs(Path(folder)):
            if figure in run.figures:
                found[run.policy][run.round] = run.figures[figure]
        ours = found.pop(policy)
        for other, theirs in found.items():
            ratios = [ours[number] / theirs[number] for number in ours.keys() & theirs.keys()]
            text = "{median:.2f} ({low:.2f}-{high:.2f})".format(**spread(ratios))
            print(f"{figure} over {other}: {text} in {len(ratios)} rounds")


if __name__ == "__main__":
    main(*sys.argv[1:])
