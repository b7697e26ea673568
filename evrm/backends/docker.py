"""Containers under Docker or Podman."""

import errno
import json
import math
import os
import shutil
import socket
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from evrm.backends.spec import Size, Spec
from evrm.core.contracts import Capabilities, Executor, Monitor
from evrm.core.units import printable

if TYPE_CHECKING:
    from evrm.config.schema import Config

_DOCKER_SOCKET, _PODMAN_SOCKET = Path("/var/run/docker.sock"), Path("/run/podman/podman.sock")


def _open_executor(config: "Config") -> Executor:
    from evrm.executor.docker.executor import DockerExecutor

    return DockerExecutor(config.docker.at(config.docker.url or _default_url()))


def _open_monitor(config: "Config", executor: Executor) -> Monitor:
    from evrm.monitor.docker import DockerMonitor

    return DockerMonitor(config.docker.at(executor.endpoint))


def _default_url() -> str:
    # With no socket at all, the error should be about the engine that is installed.
    podman_alone = shutil.which("podman") and not shutil.which("dockerd")
    paths = _sockets() or [_PODMAN_SOCKET if podman_alone else _DOCKER_SOCKET]
    return f"unix://{paths[0]}"


def _sockets() -> list[Path]:
    """The container engines' sockets that exist, in the order of preference."""
    paths = [_DOCKER_SOCKET, _PODMAN_SOCKET]
    if folder := os.environ.get("XDG_RUNTIME_DIR"):
        paths.append(Path(folder, "podman/podman.sock"))
    found: dict[Path, Path] = {}
    for path in paths:
        if os.path.exists(path):  # noqa: PTH110 (Path.exists raises in a folder closed to us)
            found.setdefault(path.resolve(), path)  # Docker's may be a link to Podman's
    # Docker's socket file can outlive Docker, and root's sockets are closed to other users.
    return list(filter(_listens, found.values())) or list(found.values())


def _listens(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(str(path)) in (0, errno.EAGAIN)


def _describe(endpoint: str) -> str:
    from evrm.platform.docker.client import engine_name

    return f" at {endpoint}" + ", which is Podman" * (engine_name(endpoint) == "Podman")


def _passed_over(config: "Config") -> dict[str, str]:
    sockets = [] if config.docker.url else _sockets()
    if sockets and sockets[0] != _DOCKER_SOCKET and shutil.which("dockerd"):
        return {
            "podman": f"using Podman at {sockets[0]}, since Docker does not answer; for Docker's"
            f" containers, start it and set DOCKER_HOST=unix://{_DOCKER_SOCKET}"
        }
    if len(sockets) < 2:
        return {}
    return {
        "podman": f"using the engine at {sockets[0]}; for the containers of Podman at"
        f" {sockets[1]}, set DOCKER_HOST=unix://{sockets[1]}"
    }


def _not_running() -> str | None:
    return shutil.which("podman") and (
        "Podman is installed, but its socket is off;"
        f" run `systemctl{' --user' * bool(os.geteuid())} enable --now podman.socket`"
    )


def compose(sizes: Sequence[Size]) -> str:
    """One document for each project. A service's replicas get the most that any needs."""
    projects: dict[str, dict[str, list[Size]]] = defaultdict(lambda: defaultdict(list))
    for size in sizes:
        project, _, service = (size.service or "").partition("/")
        title = (
            f"Project {project}."
            if service
            else "These keys are container names: use the services'."
        )
        projects[printable(title)][service or size.name].append(size)
    documents = []
    for title, services in projects.items():
        lines = [f"# {title}", "services:"]
        for name, replicas in services.items():
            was_short = any(size.was_short for size in replicas)
            cores = max(size.cores or math.inf for size in replicas)
            lines.append(f"  {json.dumps(name)}:{'  # was short' * was_short}")
            lines.append(f"    cpu_shares: {1024 * max(size.weight for size in replicas):.0f}")
            lines.append(f"    cpus: {cores:g}" if cores < math.inf else "    cpus: 0  # no quota")
            if memory_mib := max(size.memory_mib or 0 for size in replicas):
                lines.append(f"    mem_limit: {memory_mib}m")
        documents.append("\n".join(lines))
    return "\n---\n".join(documents) or "services: {}"


SPEC = Spec(
    name="docker",
    can=Capabilities(weights=True, ports=True, restores_at_once=8, processes=True),
    found=lambda config: bool(config.docker.url or _sockets()),
    open_executor=_open_executor,
    open_monitor=_open_monitor,
    opt_in="label it evrm.enable=true",
    limits_title="Compose",
    write_limits=compose,
    describe=_describe,
    passed_over=_passed_over,
    not_running=_not_running,
)
