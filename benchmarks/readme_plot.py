"""Draw the README's plot from a results folder that holds the taking-turns scenario.

python -m benchmarks.readme_plot bench-results > docs/images/bench.svg
"""

import re
import sys
from pathlib import Path

from evrm.views.plot import COLOURS, Axis, Series, escape, line_chart
from evrm_bench.report import median_run
from evrm_bench.results import load_runs
from evrm_bench.summary import by_scenario

PANELS = {"static": "Static equal split", "ddpg": "EVRM"}
WIDTH, CHART_HEIGHT, TITLE_HEIGHT = 540, 150, 22
STYLE = "text{font:11px sans-serif;fill:#5d6673}line{stroke:#dfe3e8}.t{font-size:13px;fill:#1c2128}"


def main(folder):
    policies = by_scenario(load_runs(folder))["taking-turns"]
    runs = [median_run([run for run in policies[name] if not run.problem]) for name in PANELS]
    until_s = max(run.time_s[-1] for run in runs)
    marks, top = [], 0
    for title, run in zip(PANELS.values(), runs, strict=True):
        series = [Series(n, run.time_s, t["cpu"].use, "area") for n, t in run.tracks.items()]
        axes = Axis("seconds", low=0, high=until_s), Axis("cores used", high=2.1)
        figure = line_chart(title, series, *axes, size=(WIDTH, CHART_HEIGHT))
        chart = re.search(r"<svg .*?>(.*)</svg>", figure)[1]
        top += TITLE_HEIGHT
        heading = f"{title}: done in {run.figures['seconds']:.1f} s"
        marks.append(f'<text class="t" x="74" y="{top - 2}">{heading}</text>')
        marks.append(f'<g transform="translate(0 {top})">{chart}</g>')
        top += CHART_HEIGHT
    for index, tenant in enumerate(runs[0].tracks):
        left = 74 + 130 * index
        marks.append(
            f'<rect x="{left}" y="{top + 5}" width="10" height="10" fill="{COLOURS[index]}"/>'
        )
        marks.append(f'<text x="{left + 14}" y="{top + 14}">{escape(tenant)}</text>')
    print(
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {top + 24}" width="720">'
        f'<style>{STYLE}</style><rect width="100%" height="100%" fill="#fff"/>'
        f"{''.join(marks)}</svg>"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
