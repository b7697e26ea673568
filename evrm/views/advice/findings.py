"""All the advice of one report."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from evrm.calculator.policy.protocol import Policy
from evrm.core.resources import Resource
from evrm.views.advice.neighbours import Harm, harms, peak_texts
from evrm.views.advice.patterns import Pattern, Trend, patterns, trends
from evrm.views.advice.settings import config_text
from evrm.views.advice.verdict import Verdict, judge
from evrm.views.summary import InstanceSummary, Summary


@dataclass(frozen=True)
class Findings:
    verdict: Verdict
    harms: list[Harm]
    peaks: list[str]
    patterns: dict[InstanceSummary, Pattern]
    trends: list[Trend]
    config: str


def advise(
    summary: Summary,
    policy: Policy,
    prices: Mapping[Resource, float],
    progress: Callable[[str, int, int], None],
) -> Findings:
    found = harms(summary)
    return Findings(
        judge(summary, policy, prices, progress),
        found,
        list(peak_texts(summary)),
        patterns(summary),
        trends(summary),
        config_text(summary, found),
    )
