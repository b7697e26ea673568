"""Each contender's figures on a stack, and their ratios to the roomy host's, round by round."""

from collections.abc import Sequence
from typing import Any

from evrm_bench.results import Run, outcomes
from evrm_bench.scenario import ROOMY
from evrm_bench.statistics import spread

Summary = dict[str, Any]
_COMPARED = ("memory_bytes", "requests_per_s", "p50_s", "p99_s", ".speed", ".tail")


def summarise_stack(policies: dict[str, list[Run]]) -> Summary:
    setting = next(iter(policies.values()))[0].setting
    roomy = {run.round: run.figures for run in policies.get(ROOMY, ())}
    order = sorted(policies, key=lambda name: (name != ROOMY, name))
    rows = [_policy_summary(policies[name], roomy) for name in order]
    return setting.model_dump(exclude={"mix"}) | {"policies": rows}


def _policy_summary(runs: Sequence[Run], roomy: dict[int, dict[str, float]]) -> Summary:
    def ratio(key: str) -> dict[str, float] | None:
        pairs = ((run.figures.get(key), roomy.get(run.round, {}).get(key)) for run in runs)
        return spread([own / base for own, base in pairs if own is not None and base])

    keys = dict.fromkeys(key for run in runs for key in run.figures)
    return {
        "policy": runs[0].policy,
        **outcomes(runs),
        "never_woke": sum(run.figures.get("woke") == 0 for run in runs),
        "vs_roomy": {key: ratio(key) for key in keys if key.endswith(_COMPARED)},
        "figures": {k: spread([r.figures[k] for r in runs if k in r.figures]) for k in keys},
    }
