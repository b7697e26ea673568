"""A summary of mixes as tables and notes."""

from collections.abc import Sequence

from evrm_bench.contender import takeovers
from evrm_bench.mixes.verdict import TOLERANCE, Summary
from evrm_bench.scenario import OWNER

Table = tuple[list[str], list[list[str]]]
_GROUPS = {"all": "all", "no_lifted_neighbour": "the rest", "lifted_neighbour": "beside lifted"}


def title(summary: Summary) -> str:
    return f"{summary['scenario']}: time under {summary['policy']} over time under {OWNER}"


def verdicts(summary: Summary) -> Table:
    rows = []
    for key, label in _GROUPS.items():
        group = summary[key]
        worse_counts = f"{group['worse']} ({group['clearly_worse']})"
        figures = ["-"] * 4
        if worst := group["worst"]:
            figures = [
                f"{group['best']['time_ratio']['median']:.2f}",
                f"{group['time_ratio']['median']:.2f}",
                _ratio(worst),
                f"{worst['mix']}{worst['name'][0]}",
            ]
        rows.append([label, str(group["instances"]), worse_counts, str(group["better"]), *figures])
    return ["instances", "count", "worse", "better", "best", "median", "worst", "in"], rows


def worse(summary: Summary) -> list[Summary]:
    rows = summary["instances"]
    return [r for r in rows if r["time_ratio"] and r["time_ratio"]["median"] > 1 + TOLERANCE]


def instances(rows: Sequence[Summary]) -> Table:
    return ["mix", "instance", "owner's settings", "time", "beside lifted"], [
        [
            str(row["mix"]),
            row["name"],
            _settings(row),
            _ratio(row),
            " ".join(name[0] for name in row["lifted_neighbours"]) or "-",
        ]
        for row in rows
    ]


def _settings(row: Summary) -> str:
    words = [f"{row['quota_cores']:g} cores"] if row["quota_cores"] else []
    words += [f"{row['cpu_shares']} shares"] if row["cpu_shares"] else []
    words += [] if row["managed"] else ["unmanaged"]
    return ", ".join(words) or "-"


def _ratio(row: Summary) -> str:
    ratio = row["time_ratio"]
    return "{median:.2f} ({low:.2f}-{high:.2f})".format(**ratio) if ratio else "-"


def notes(summary: Summary) -> list[str]:
    rounds = " or ".join(map(str, summary["rounds"])) or "0"
    others = takeovers(summary["policy"], summary["decided_by"])
    return [
        f"worse and better are by over {TOLERANCE:.0%}; in brackets, worse over the whole interval",
        *(f"ran: {tool}" for tool in summary["tools"]),
        f"mixes compared: {summary['mixes']}; rounds of each: {rounds}",
        *(f"{other} took over at times" for other in others),
        *(f"failed: {problem}" for problem in summary["problems"]),
    ]
