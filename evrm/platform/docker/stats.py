"""A container's figures from the engine's stats stream, for when its cgroup is out of reach."""

import logging
import threading
import time
from typing import Any

from evrm.core.contracts import UNKNOWN, Sample
from evrm.core.errors import EvrmError
from evrm.core.resources import NET_IN, NET_OUT
from evrm.platform.docker.client import engine_errors

log = logging.getLogger(__name__)

_RETRY_S = 2.0


def sample_from_stats(stats: dict[str, Any], time_s: float) -> Sample | None:
    """None for the near-empty reply of a stopped container. Keys differ between v1 and v2."""
    cpu, memory = stats.get("cpu_stats") or {}, stats.get("memory_stats") or {}
    if not cpu.get("system_cpu_usage"):
        return None
    throttling, detail = cpu.get("throttling_data") or {}, memory.get("stats") or {}
    resident_bytes = float(memory.get("usage", UNKNOWN))
    idle_bytes = detail.get("total_inactive_file", detail.get("inactive_file", 0))
    memory_bytes = resident_bytes - min(idle_bytes, resident_bytes)
    cache_bytes = min(detail.get("total_active_file", detail.get("active_file", 0)), memory_bytes)
    networks = (stats.get("networks") or {}).values()
    return Sample(
        time_s,
        cpu_s=(cpu.get("cpu_usage") or {}).get("total_usage", UNKNOWN) / 1e9,
        periods=throttling.get("periods", UNKNOWN),
        throttled_periods=throttling.get("throttled_periods", UNKNOWN),
        memory_bytes=memory_bytes,
        resident_bytes=resident_bytes,
        need_bytes=memory_bytes - cache_bytes,
        cache_bytes=cache_bytes,
        used={
            resource: sum(net[key] for net in networks)
            for resource, key in ((NET_IN, "rx_bytes"), (NET_OUT, "tx_bytes"))
            if networks
        },
    )


class StatsStream:
    """Follows one container's stream on a thread of its own."""

    def __init__(self, client: Any, container_id: str) -> None:
        self._latest: Sample | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._follow, args=(client, container_id), daemon=True).start()

    def _follow(self, client: Any, container_id: str) -> None:
        logged = False
        while not self._closed.is_set():
            try:
                with engine_errors(client.base_url):
                    for stats in client.stats(container_id, decode=True, stream=True):
                        if self._closed.is_set():
                            return
                        self._latest = sample_from_stats(stats, time.monotonic())
            except EvrmError:
                pass  # the monitor reports an engine that is away, and drops a lost container
            except Exception:
                if not (logged or self._closed.is_set()):
                    log.exception("cannot read a container's stats", extra={"id": container_id})
                logged = True
            self._closed.wait(_RETRY_S)

    def sample(self) -> Sample | None:
        return self._latest

    def close(self) -> None:
        self._closed.set()
