"""Draw the README's plot from a results folder that holds the taking-turns scenario.

python -m benchmarks.readme_plot bench-results > docs/images/bench.svg
"""

import sys
from itertools import cycle
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from evrm.views.plot import COLOURS, Axis, Chart, Series, style
from evrm_bench.report import median_run
from evrm_bench.results import load_runs
from evrm_bench.summary import by_scenario

PANELS = {"static": "Static equal split", "ddpg": "EVRM"}


def main(folder):
    policies = by_scenario(load_runs(folder))["taking-turns"]
    runs = [median_run([run for run in policies[name] if not run.problem]) for name in PANELS]
    across = Axis("seconds", high=max(run.time_s[-1] for run in runs))
    figure = Figure((7.5, 5), layout="constrained")
    for axes, title, run in zip(figure.subplots(2), PANELS.values(), runs, strict=True):
        tenants = zip(run.tracks.items(), cycle(COLOURS))
        series = [Series(n, run.time_s, t["cpu"].use, colour, "area") for (n, t), colour in tenants]
        chart = Chart(title, series, across, Axis("cores used", high=2.1))
        style(axes)
        chart.draw(axes)
        axes.set_title(f"{title}: done in {run.figures['seconds']:.1f} s", loc="left")
    keys = [Patch(color=colour, label=name) for name, colour in chart.legend.items()]
    figure.legend(handles=keys, loc="outside lower left", ncols=len(keys), frameon=False)
    figure.savefig(sys.stdout, format="svg", metadata={"Date": None})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
