"""An instance's latency target. Only the config can give one, since it names addresses."""

import re
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import Field, model_validator

from evrm.config.base import Seconds, Section
from evrm.core.latency import LatencyTarget, Source

_LABEL = r'\s*[a-zA-Z_]\w*\s*=\s*"[^"\\]*"\s*'
_HISTOGRAM = re.compile(rf"[a-zA-Z_:][\w:]*(\{{{_LABEL}(,{_LABEL})*\}})?", re.A)
_EXAMPLES: dict[Source, str] = {
    "metrics": "http://127.0.0.1:9100/metrics",
    "prometheus": "http://127.0.0.1:9090",
    "probe": "http://127.0.0.1:8080/health or tcp://127.0.0.1:5432",
}


class LatencyConfig(Section):
    target: Seconds
    quantile: float = 0.99
    window: Annotated[Seconds, Field(ge=1, le=3600)] | None = None
    metrics: str | None = None
    histogram: str | None = None
    prometheus: str | None = None
    query: str | None = None
    probe: str | None = None

    @property
    def _urls(self) -> dict[Source, str]:
        return {key: url for key in _EXAMPLES if (url := getattr(self, key)) is not None}

    @model_validator(mode="after")
    def _consistent(self) -> "LatencyConfig":
        if not 1e-6 <= self.target <= 3600:
            raise ValueError('target must be from 1us to 1h; write it like "20ms"')
        if not 0.5 <= self.quantile <= 0.9999:
            raise ValueError("quantile must be from 0.5 to 0.9999; for the p99, write 0.99")
        if len(self._urls) > 1:
            raise ValueError(f"{' and '.join(self._urls)} are each a source; keep one")
        for url, what in (("metrics", "histogram"), ("prometheus", "query")):
            if bool(getattr(self, url)) != bool(getattr(self, what)):
                raise ValueError(f"{url} and {what} go together; give both")
        if self.histogram and not _HISTOGRAM.fullmatch(self.histogram):
            raise ValueError('histogram must be a name, or one with labels: NAME{route="/api"}')
        for key, url in self._urls.items():
            if not _is_address(url, tcp_too=key == "probe"):
                raise ValueError(f"{key} is not an address; write it like {_EXAMPLES[key]}")
        return self

    def to_target(self) -> LatencyTarget:
        source, url = next(iter(self._urls.items()), ("push", ""))
        window_s = self.window or (60.0 if self.prometheus else 10.0)
        query = self.histogram or self.query or ""
        return LatencyTarget(self.target, self.quantile, window_s, source, url, query)


def _is_address(url: str, tcp_too: bool) -> bool:
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:
        return False
    known = parts.scheme in ("http", "https") or (tcp_too and parts.scheme == "tcp" and bool(port))
    return known and bool(parts.hostname) and bool(re.fullmatch(r"[!-~]+", url))
