"""A target's course as events. Each tells of the ticks since the last, which were all alike."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from evrm.core.snapshot import Snapshot
from evrm.core.units import printable

_LONGEST_S = 10.0
_LONGEST_TICK_S = 60.0


@dataclass
class _Stretch:
    likeness: object
    last: dict[str, Any]  # its latest tick, as an event
    untold_s: float = 0.0


class LatencyEvents:
    def __init__(self) -> None:
        self._stretches: dict[tuple[str, str], _Stretch] = {}
        self._last_s: float | None = None

    def of(self, snapshot: Snapshot) -> Iterator[dict[str, Any]]:
        now_s, before, self._stretches = snapshot.time_unix_s, self._stretches, {}
        tick_s, self._last_s = min(max(now_s - (self._last_s or now_s), 0), _LONGEST_TICK_S), now_s
        begun = []
        for row in snapshot.rows:
            if not (latency := row.latency):
                continue
            squeezed = {printable(name): dict(each) for name, each in latency.squeezed.items()}
            who = {"instance": printable(row.name), "backend": row.backend}
            event = {"time": now_s, "kind": "latency"} | who | latency.to_json()
            event["squeezed"] = squeezed
            whom = {name: list(each) for name, each in squeezed.items()}
            likeness, key = (
                (latency.target, latency.met, latency.reason, whom),
                (row.backend, row.id),
            )
            if alike := key in before and before[key].likeness == likeness:
                stretch = before.pop(key)
            else:
                stretch = _Stretch(likeness, event)
            stretch.last, stretch.untold_s = event, stretch.untold_s + tick_s
            self._stretches[key] = stretch
            if not alike or stretch.untold_s >= _LONGEST_S:
                begun.append(stretch)
        for stretch in (*(each for each in before.values() if each.untold_s), *begun):
            yield stretch.last | {"for_s": round(stretch.untold_s, 3)}
            stretch.untold_s = 0.0

    def rest(self) -> list[dict[str, Any]]:
        """What is still untold at the end."""
        ended, self._stretches = self._stretches.values(), {}
        return [each.last | {"for_s": round(each.untold_s, 3)} for each in ended if each.untold_s]
