"""The JSON of `evrm report`."""

from typing import Any

from evrm.core.resources import Resource
from evrm.core.snapshot import finite
from evrm.views import rightsize
from evrm.views.advice.findings import Findings
from evrm.views.summary import InstanceSummary, Summary


def to_json(summary: Summary, findings: Findings) -> dict[str, Any]:
    layout = summary.layout
    return {
        "verdict": findings.verdict.to_json(),
        "harms": [harm.to_json() for harm in findings.harms],
        "trends": [trend.to_json() for trend in findings.trends],
        "config": findings.config,
        "start": summary.start_s,
        "end": summary.end_s,
        "modes": {
            mode: {resource: _or_null(found) for resource, found in summary.figures(mode).items()}
            for mode in summary.modes
        },
        "instances": [
            {"name": instance.name, "backend": instance.backend, "class": instance.service_class}
            | {
                "service": instance.service,
                "pattern": (pattern := findings.patterns.get(instance)) and pattern._asdict(),
                "suggested_weight": rightsize.suggested_weight(instance),
                "why_no_limits": rightsize.why_no_limits(instance),
            }
            | {resource: _or_null(figures_of(instance, resource)) for resource in layout}
            for instance in summary.instances
        ],
        "oom_kills": summary.kills,
        "latency": summary.targets,
        "paste": rightsize.texts_to_paste(summary),
        "damaged": summary.damaged,
        "notes": summary.notes,
    }


def figures_of(instance: InstanceSummary, resource: Resource) -> dict[str, float]:
    use = instance.use(resource)
    return use.totals.figures() | {
        "mean": use.totals.ratio("used", "seconds"),
        "max": use.peak,
        "owner_limit": use.owner_limit,
        "suggested_limit": rightsize.suggested_limit(instance, resource),
    }


def _or_null(figures: dict[str, float]) -> dict[str, float | None]:
    return {key: finite(value) for key, value in figures.items()}
