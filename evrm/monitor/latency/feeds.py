"""The feed of each latency target. Sources are asked on threads of their own, never on the loop."""

import logging
import threading
import time
from collections.abc import Mapping, Sequence

from evrm.core.errors import EvrmError
from evrm.core.latency import LatencyReading, LatencyTarget
from evrm.monitor.latency.window import Window

log = logging.getLogger(__name__)

_RETRY_S = 1.0


class _Feed:
    def __init__(self, target: LatencyTarget, tick_s: float) -> None:
        self.window, self.closed = Window(target), threading.Event()
        if target.source != "push":
            arguments = target, tick_s
            threading.Thread(
                target=self._follow, args=arguments, name="latency", daemon=True
            ).start()

    def _follow(self, target: LatencyTarget, tick_s: float) -> None:
        from evrm.monitor.latency.sources import SOURCES  # most daemons need no HTTP client

        source, wait_s, logged = SOURCES[target.source](target, tick_s), 0.0, False
        while not self.closed.wait(wait_s):
            began_s, wait_s = time.monotonic(), _RETRY_S
            try:
                source.poll(self.window)
                wait_s = max(began_s + source.gap_s - time.monotonic(), 0)
            except EvrmError as error:
                self.window.lose(str(error), source_failed=True)
            except Exception as error:  # or the thread would end, and nobody would know
                if not logged:
                    log.exception("unexpected failure")
                logged = True
                self.window.lose(f"unexpected failure: {error!r}", source_failed=True)


class Feeds:
    """Instances whose targets are the same, with the same address, share a feed."""

    def __init__(self) -> None:
        self._feeds: dict[tuple[LatencyTarget, str], _Feed] = {}
        self._by_name: dict[str, tuple[LatencyTarget, _Feed]] = {}

    def read(
        self, targets: Mapping[str, LatencyTarget], tick_s: float
    ) -> dict[str, LatencyReading]:
        """Once a tick, with every target by its instance's name."""
        keys = {name: (t, name if t.source == "push" else "") for name, t in targets.items()}
        for key in self._feeds.keys() - keys.values():
            self._feeds.pop(key).closed.set()
        for key in keys.values() - self._feeds.keys():
            self._feeds[key] = _Feed(key[0], tick_s)
        self._by_name = {name: (key[0], self._feeds[key]) for name, key in keys.items()}
        readings = {key: feed.window.read(time.monotonic()) for key, feed in self._feeds.items()}
        return {name: readings[key] for name, key in keys.items()}

    def push(self, name: str, seen_s: float | Sequence[float]) -> None:
        """From any thread: the quantile, or the latencies of single requests."""
        if name not in self._by_name:
            raise EvrmError(
                f"no managed instance called {name!r} has a latency target; see `evrm status`"
            )
        target, feed = self._by_name[name]
        if target.source != "push":
            raise EvrmError(f"{name} takes its latency from `{target.source}`; remove that to push")
        if isinstance(seen_s, Sequence):
            feed.window.add_requests(time.monotonic(), seen_s)
        else:
            feed.window.add_quantile(time.monotonic(), seen_s)

    def close(self) -> None:
        self.read({}, 0)
