"""The JSON of `evrm report`."""

from typing import Any

from evrm.core.resources import Resource
from evrm.core.snapshot import finite
from evrm.views import rightsize
from evrm.views.summary import InstanceSummary, Summary


def to_json(summary: Summary) -> dict[str, Any]:
    layout = summary.layout
    return {
        "start": summary.start_s,
        "end": summary.end_s,
        "modes": {
            mode: {resource: _or_null(found) for resource, found in summary.figures(mode).items()}
            for mode in summary.modes
        },
        "instances": [
            {"name": instance.name, "backend": instance.backend, "class": instance.service_class}
            | {resource: _or_null(figures_of(instance, resource)) for resource in layout}
            for instance in summary.instances
        ],
        "oom_kills": summary.kills,
        "latency": summary.targets,
        "paste": rightsize.texts_to_paste(summary),
        "damaged": summary.damaged,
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
