"""Saying which instances the globs pass over, and why."""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING

from evrm.core.contracts import Monitor
from evrm.core.errors import EvrmError

if TYPE_CHECKING:
    from evrm.config.schema import Config

_MOST_NAMED = 20  # for each reason; a host can have hundreds of containers


def note(backend: str, open_monitor: Callable[[], Monitor], config: "Config") -> dict[str, str]:
    from evrm.config.instance import passed_over

    names: dict[str, list[str]] = {}
    # A backend that does not open has said so already.
    with contextlib.suppress(EvrmError), contextlib.closing(open_monitor()) as monitor:
        for instance in sorted(monitor.instances(), key=lambda each: each.name):
            if instance.exact_only and passed_over(instance, config):
                names.setdefault(instance.exact_only, []).append(instance.name)
    if not names:
        return {}
    reasons = "; ".join(f"{_some(each)} ({why})" for why, each in names.items())
    return {backend: f"no glob opts these in, only an exact name: {reasons}"}


def _some(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + f" and {more} more" * (more > 0)
