"""Finding and opening the backends that a host has."""

import errno
import importlib
import importlib.util
import os
import shutil
import socket
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from evrm.backend import Backend, Executor, Monitor
from evrm.errors import EvrmError

if TYPE_CHECKING:  # the schema and the command line take the names from here
    from evrm.config.schema import Config

EngineName = Literal["docker", "libvirt", "kubernetes"]
BackendName = Literal[EngineName, "sim"]
ENGINES: tuple[str, ...] = get_args(EngineName)
_EXTRAS = {"libvirt": "kvm", "kubernetes": "k8s"}
_DOCKER_SOCKET, _PODMAN_SOCKET = Path("/var/run/docker.sock"), Path("/run/podman/podman.sock")
_LIBVIRT_SOCKETS = (Path("/run/libvirt/libvirt-sock"), Path("/run/libvirt/virtqemud-sock"))


def detect(config: "Config") -> list[str]:
    """The backends that were asked for, or else those that this host shows signs of."""
    if config.backends:
        return list(dict.fromkeys(config.backends))
    signs = {
        "docker": config.docker.url or _sockets(),
        "libvirt": config.libvirt.url or any(path.exists() for path in _LIBVIRT_SOCKETS),
        # A kubeconfig alone is common on workstations; only a node agent has a node's name.
        "kubernetes": os.environ.get("NODE_NAME")
        and (config.kubernetes.url or os.environ.get("KUBERNETES_SERVICE_HOST")),
    }
    found = [name for name, sign in signs.items() if sign]
    if not found and shutil.which("podman"):
        raise EvrmError(
            "Podman is installed, but its socket is off;"
            f" run `systemctl{' --user' * bool(os.geteuid())} enable --now podman.socket`"
        )
    if not found:
        raise EvrmError(
            "found no Docker, Podman, libvirt or Kubernetes on this host; start one, set"
            " DOCKER_HOST or LIBVIRT_DEFAULT_URI, or try `evrm demo`"
        )
    return found


def passed_over(config: "Config") -> str | None:
    """A note on a second container engine, if the choice between them was ours."""
    sockets = [] if config.docker.url else _sockets()
    if not sockets or "docker" not in detect(config):
        return None
    if sockets[0] != _DOCKER_SOCKET and shutil.which("dockerd"):
        return (
            f"using Podman at {sockets[0]}, since Docker does not answer; for Docker's containers,"
            f" start it and set DOCKER_HOST=unix://{_DOCKER_SOCKET}"
        )
    if len(sockets) == 1:
        return None
    return (
        f"using the engine at {sockets[0]}; for the containers of Podman at {sockets[1]},"
        f" set DOCKER_HOST=unix://{sockets[1]}"
    )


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


def _section(name: str, config: "Config", endpoint: str | None = None) -> Any:
    section = getattr(config, name)
    if name == "docker" and not (endpoint or section.url):
        # With no socket at all, the error should be about the engine that is installed.
        podman_alone = shutil.which("podman") and not shutil.which("dockerd")
        paths = _sockets() or [_PODMAN_SOCKET if podman_alone else _DOCKER_SOCKET]
        endpoint = f"unix://{paths[0]}"
    return section.model_copy(update={"url": endpoint}) if endpoint else section


def open_monitor(name: str, config: "Config") -> Monitor:
    monitor: Monitor = _part("monitor", name)(_section(name, config))
    return monitor


def open_executor(name: str, config: "Config", endpoint: str | None = None) -> Executor:
    executor: Executor = _part("executor", name)(_section(name, config, endpoint))
    return executor


def open_backend(name: str, config: "Config") -> Backend:
    executor = open_executor(name, config)
    return Backend(name, open_monitor(name, config), executor)


def _part(layer: str, name: str) -> Any:
    if name in _EXTRAS and importlib.util.find_spec(name) is None:
        raise EvrmError(
            f"the {name} backend needs the {_EXTRAS[name]} extra;"
            f' in EVRM\'s folder run: pip install ".[{_EXTRAS[name]}]"'
        )
    module = importlib.import_module(f"evrm.{layer}.{name}")
    return getattr(module, name.capitalize() + layer.capitalize())
