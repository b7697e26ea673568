"""Finding Docker containers, and reading them."""

import contextlib
import logging
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from evrm.backend import UNKNOWN, Instance, Monitor, Sample
from evrm.config.docker import DockerConfig
from evrm.docker_client import DEFAULT_URL, connect, engine_errors
from evrm.errors import EngineError, GoneError
from evrm.monitor.cgroup import CgroupPaths, CgroupReader, find_cgroup
from evrm.monitor.docker_stats import StatsStream
from evrm.monitor.netdev import Port, host_veths, read_devices
from evrm.resources import CPU, MEMORY, NET_IN, NET_OUT

log = logging.getLogger(__name__)

_EVENTS = [
    *("start", "die", "destroy", "pause", "unpause", "rename", "update"),
    *("connect", "disconnect"),
]
_STATS_NOTE = "cgroup files are out of reach: reading the docker stats stream, without the guard"


@dataclass
class _Details:
    pid: int
    cgroup: CgroupPaths | None
    own_network: bool
    ports: tuple[Port, ...] | None = None  # finding them takes 5 ms, so it waits until asked


class DockerMonitor(Monitor):
    """A thread follows the engine's events; figures come straight from the kernel."""

    weights = True

    def __init__(self, config: DockerConfig, proc: Path = Path("/proc")) -> None:
        self._config, self._proc = config, proc
        self._url = config.url or DEFAULT_URL
        self._client = connect(self._url)
        self._instances: dict[str, Instance] = {}
        self._readers: dict[str, tuple[float, CgroupReader | StatsStream]] = {}
        self._closed = threading.Event()
        self._events = self._subscribe()
        threading.Thread(target=self._follow, name="docker-events", daemon=True).start()

    def instances(self) -> Sequence[Instance]:
        return list(self._instances.values())

    def sample(self, instance: Instance) -> Sample | None:
        reader = self._reader(instance)
        sample = reader.sample()
        if sample and not instance.details.own_network:
            sample.net_in_bytes = sample.net_out_bytes = UNKNOWN
        elif sample and isinstance(reader, CgroupReader):
            with contextlib.suppress(OSError, GoneError):
                devices = read_devices(f"{self._proc}/{instance.details.pid}/net/dev")
                sample.net_in_bytes = sum(received for received, _ in devices.values())
                sample.net_out_bytes = sum(sent for _, sent in devices.values())
        return sample

    def glance(self, instance: Instance) -> Sample | None:
        reader = self._reader(instance)
        return reader.glance() if isinstance(reader, CgroupReader) else None

    def ports(self, instance: Instance) -> tuple[Port, ...]:
        details: _Details = instance.details
        if details.ports is None:
            details.ports = ()
            # The cgroup proves that the process id is still this container's.
            if details.own_network and find_cgroup(details.pid, instance.id, self._proc):
                with contextlib.suppress(OSError, EngineError, GoneError):
                    details.ports = tuple(host_veths(details.pid))
        return details.ports

    def cgroup(self, instance: Instance) -> CgroupPaths | None:
        details: _Details = instance.details
        return details.cgroup

    def alarm_fds(self, instance: Instance, limit_bytes: float) -> Mapping[int, int]:
        reader = self._reader(instance)
        return reader.alarm_fds(limit_bytes) if isinstance(reader, CgroupReader) else {}

    def release(self, instance: Instance) -> None:
        if opened := self._readers.pop(instance.id, None):
            opened[1].close()

    def pool(self, managed_ids: frozenset[str]) -> Mapping[int, float] | None:
        if self._url.startswith("unix:"):
            return None
        # This machine's figures say nothing of a remote engine's host.
        return {CPU: 0.9 * self._info["NCPU"], MEMORY: 0.9 * self._info["MemTotal"]}

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(Exception):  # the stream may be broken in any way by now
            self._events.close()
        for _, reader in self._readers.values():
            reader.close()
        self._client.close()

    def _reader(self, instance: Instance) -> CgroupReader | StatsStream:
        opened = self._readers.get(instance.id)
        if opened is None or opened[0] != instance.started_at_s:
            self.release(instance)
            cgroup = instance.details.cgroup
            reader = CgroupReader(cgroup) if cgroup else StatsStream(self._client, instance.id)
            opened = self._readers[instance.id] = (instance.started_at_s, reader)
        return opened[1]

    def _subscribe(self) -> Any:
        """Subscribe first and list second, so that nothing falls between the two."""
        with engine_errors(self._url):
            self._info = self._client.info()
            filters = {"type": ["container", "network"], "event": _EVENTS}
            events = self._client.events(decode=True, filters=filters)
            try:
                running = {row["Id"] for row in self._client.containers()}
            except BaseException:
                events.close()
                raise
        for container_id in running | set(self._instances):
            self._inspect(container_id)
        return events

    def _follow(self) -> None:
        while not self._closed.is_set():
            try:
                with engine_errors(self._url):
                    for event in self._events:
                        self._handle(event)
                    if not self._closed.wait(0.5):
                        self._events = self._subscribe()
                        self.fault = None
            except (EngineError, GoneError, ValueError) as error:
                self.fault = str(error)
                self._events = iter(())

    def _handle(self, event: dict[str, Any]) -> None:
        actor = event.get("Actor") or {}
        container_id = actor.get("ID", "")
        if event.get("Type") == "network":
            container_id = (actor.get("Attributes") or {}).get("container", "")
            if container_id not in self._instances:
                return
        known = self._instances.get(container_id)
        if event.get("Action") == "destroy":
            self._instances.pop(container_id, None)
        elif event.get("Action") == "update" and known:
            self._instances[container_id] = replace(known, revision=known.revision + 1)
        else:
            self._inspect(container_id)

    def _inspect(self, container_id: str, tries: int = 3) -> None:
        try:
            with engine_errors(self._url):
                attrs = self._client.inspect_container(container_id)
        except GoneError:
            attrs = None
        except EngineError as error:
            # One container that hangs the engine's inspect must not hide the others.
            log.warning("cannot inspect a container", extra={"id": container_id, "error": error})
            if tries > 1 and not self._closed.is_set():
                retry = threading.Timer(5, self._inspect, (container_id, tries - 1))
                retry.daemon = True
                retry.start()
            return
        if attrs and attrs["State"]["Running"] and not attrs["State"]["Restarting"]:
            self._instances[container_id] = self._describe(attrs)
        else:
            self._instances.pop(container_id, None)

    def _describe(self, attrs: dict[str, Any]) -> Instance:
        state, host_config = attrs["State"], attrs["HostConfig"]
        cgroup = find_cgroup(state["Pid"], attrs["Id"], self._proc)
        mode = host_config.get("NetworkMode") or "default"
        own_network = mode not in ("host", "none") and not mode.startswith("container:")
        refusals = self._refusals(host_config)
        if not own_network:
            refusals |= dict.fromkeys((NET_IN, NET_OUT), f"network mode {mode.split(':')[0]}")
        return Instance(
            id=attrs["Id"],
            name=attrs["Name"].removeprefix("/"),
            labels=attrs["Config"].get("Labels") or {},
            started_at_s=datetime.fromisoformat(state["StartedAt"]).timestamp(),
            revision=time.monotonic_ns(),
            on_hold="the container is paused" if state["Paused"] else None,
            refusals=refusals,
            minimums={MEMORY: reserved}
            if (reserved := host_config.get("MemoryReservation"))
            else {},
            maximums={CPU: float(self._info["NCPU"])},
            notes=() if cgroup else (_STATS_NOTE,),
            details=_Details(state["Pid"], cgroup, own_network),
        )

    def _refusals(self, host_config: dict[str, Any]) -> dict[int, str]:
        has_gpu = host_config.get("DeviceRequests") or "nvidia" in (
            host_config.get("Runtime") or ""
        )
        if has_gpu and not self._config.update_gpu_containers:
            why = "an update can cut it off from its GPU; see docker.update_gpu_containers"
            return {CPU: why, MEMORY: why}
        return {
            resource: f"the engine has no {controller} controller; delegate it, or run it as root"
            for resource, key, controller in (
                (CPU, "CpuCfsQuota", "cpu"),
                (MEMORY, "MemoryLimit", "memory"),
            )
            if not self._info.get(key, True)
        }
