"""Finding and opening the backends that a host has."""

import importlib
import importlib.util
import os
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


def detect(config: "Config") -> list[str]:
    """The backends that were asked for, or else those that this host shows signs of."""
    if config.backends:
        return list(dict.fromkeys(config.backends))
    signs = {
        "docker": config.docker.url or Path("/var/run/docker.sock").exists(),
        "libvirt": config.libvirt.url
        or any(Path("/run/libvirt", name).exists() for name in ("libvirt-sock", "virtqemud-sock")),
        # A kubeconfig alone is common on workstations; only a node agent has a node's name.
        "kubernetes": os.environ.get("NODE_NAME")
        and (config.kubernetes.url or os.environ.get("KUBERNETES_SERVICE_HOST")),
    }
    found = [name for name, sign in signs.items() if sign]
    if not found:
        raise EvrmError(
            "found no Docker, libvirt or Kubernetes on this host; start one, set DOCKER_HOST"
            " or LIBVIRT_DEFAULT_URI, or try `evrm demo`"
        )
    return found


def open_monitor(name: str, config: "Config") -> Monitor:
    monitor: Monitor = _part("monitor", name)(getattr(config, name))
    return monitor


def open_executor(name: str, config: "Config", endpoint: str | None = None) -> Executor:
    section = getattr(config, name)
    if endpoint:
        section = section.model_copy(update={"url": endpoint})
    executor: Executor = _part("executor", name)(section)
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
