"""The sources that EVRM asks itself. Each `poll` adds to a window, or raises `EvrmError`."""

import json
import math
import re
import time
from collections import defaultdict
from urllib.parse import urlencode, urlsplit

import numpy as np

from evrm.core.errors import EvrmError
from evrm.core.latency import LatencyTarget
from evrm.monitor.latency import fetch
from evrm.monitor.latency.window import Counts, Window

_DEADLINE_S = 2.0
_MOST_SERIES = 20_000
_LABELS_AND_VALUE = r'\{(?:[^"}\n]|"(?:[^"\\\n]|\\.)*+")*+\} +[^\s#]+'


class Histogram:
    """A service's own Prometheus histogram. All its series with the given labels are summed."""

    def __init__(self, target: LatencyTarget, tick_s: float) -> None:
        self.gap_s = max(tick_s / 2, 0.25)  # between the starts of two polls
        self._url = urlsplit(target.url)
        self._name = target.query.partition("{")[0].removesuffix("_bucket")
        self._labels = dict(re.findall(r'(\w+)\s*=\s*"([^"]*)"', target.query)).items()
        self._unit_s = 0.001 if self._name.endswith(("_milliseconds", "_ms")) else 1.0
        self._last: dict[object, dict[float, float]] | None = None

    def poll(self, window: Window) -> None:
        last, self._last = self._last, None
        self._last = now = self._series(fetch.get(self._url, _DEADLINE_S))
        if last is None:
            return None
        rises: dict[float, float] = defaultdict(float)
        for key, buckets in now.items():
            before = last.get(key) or dict.fromkeys(buckets, 0.0)
            if before.keys() != buckets.keys() or any(buckets[e] < before[e] for e in buckets):
                return window.lose("its counters have been reset")
            for edge, count in buckets.items():
                rises[edge] += count - before[edge]
        edges = sorted(rises)
        # A service that serves during a scrape can be caught between two buckets.
        up_to = np.maximum.accumulate([rises[edge] for edge in edges])
        return window.add_counts(
            time.monotonic(), Counts(np.array(edges[:-1]) * self._unit_s, up_to)
        )

    def _series(self, body: bytes) -> dict[object, dict[float, float]]:
        from prometheus_client.parser import text_string_to_metric_families

        # The parser is slow, so it gets the histogram's lines alone, without their exemplars.
        pattern = f"(?m)^{re.escape(self._name)}_bucket{_LABELS_AND_VALUE}"
        lines = re.findall(pattern, body.decode(errors="replace"))
        where = f"histogram {self._name} at {fetch.address(self._url)}"
        if len(lines) > _MOST_SERIES:
            raise EvrmError(f"{where} has over {_MOST_SERIES} series; use a PromQL query")
        series: dict[object, dict[float, float]] = defaultdict(dict)
        try:
            for family in text_string_to_metric_families("\n".join(lines)):
                for _, labels, count, *_ in family.samples:
                    if self._labels <= labels.items():
                        edge = float(labels.pop("le"))
                        series[frozenset(labels.items())][edge] = float(count)
        except (ValueError, KeyError, IndexError):
            raise EvrmError(f"{where} is not in Prometheus' text format") from None
        if not series:
            raise EvrmError(f"there is no {where}; check its name and labels")
        shapes = {frozenset(buckets) for buckets in series.values()}
        numbers = np.array([pair for buckets in series.values() for pair in buckets.items()])
        edges, sound = shapes.pop(), (numbers >= 0).all() and np.isfinite(numbers[:, 1]).all()
        if shapes or len(edges) < 2 or math.inf not in edges or not sound:
            raise EvrmError(f"the buckets of {where} are uneven or broken; name one series")
        return series


class Query:
    """A PromQL query that gives the quantile itself, in seconds. Of several, the slowest counts."""

    def __init__(self, target: LatencyTarget, tick_s: float) -> None:
        self.gap_s, url = max(tick_s, 1.0), urlsplit(target.url)
        path = url.path.rstrip("/").removesuffix("/api/v1/query") + "/api/v1/query"
        query = "&".join(filter(None, (url.query, urlencode({"query": target.query}))))
        self._url = url._replace(path=path, query=query)
        # A change shows only as the query's own window moves on, so one answer is little news.
        self._news = min(4 * self.gap_s / target.window_s, 1.0)

    def poll(self, window: Window) -> None:
        body, where = fetch.get(self._url, _DEADLINE_S, range(200, 423)), fetch.address(self._url)
        try:
            answer = json.loads(body)
            if answer["status"] != "success":
                raise EvrmError(f"{where} refuses the query: {str(answer['error'])[:200]}")
            kind, result = answer["data"]["resultType"], answer["data"]["result"]
            pairs = [result] if kind == "scalar" else [each["value"] for each in result]
            latencies_s = [float(text) for _, text in pairs]
        except (ValueError, KeyError, TypeError, RecursionError):
            raise EvrmError(f"{where} gives no number; check the address and the query") from None
        if known_s := [each for each in latencies_s if 0 <= each < math.inf]:
            window.add_quantile(time.monotonic(), max(known_s), self._news)
        else:
            window.lose("its query has no value just now")


class Probe:
    """Times a GET, or a TCP connection, one at a time and each on a new connection."""

    def __init__(self, target: LatencyTarget, tick_s: float) -> None:
        self.gap_s = min(max(target.window_s * (1 - target.quantile) / 2, 0.02), 0.25)
        self._url, self._deadline_s = urlsplit(target.url), max(_DEADLINE_S, 4 * target.target_s)

    def poll(self, window: Window) -> None:
        began_s = time.monotonic()
        (fetch.connect if self._url.scheme == "tcp" else fetch.get)(self._url, self._deadline_s)
        now_s = time.monotonic()
        window.add_requests(now_s, [now_s - began_s])


SOURCES: dict[str, type[Histogram | Query | Probe]] = {
    "metrics": Histogram,
    "prometheus": Query,
    "probe": Probe,
}
