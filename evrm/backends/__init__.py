"""The backends, and finding and opening those that a host has."""

from typing import TYPE_CHECKING

from evrm.backends import cgroup, docker, kubernetes, libvirt, sim, systemd
from evrm.backends.spec import Spec
from evrm.core.contracts import Backend, Executor
from evrm.core.errors import EvrmError

if TYPE_CHECKING:
    from evrm.config.schema import Config

_ALL = (docker.SPEC, libvirt.SPEC, kubernetes.SPEC, systemd.SPEC, cgroup.SPEC, sim.SPEC)
SPECS = {spec.name: spec for spec in _ALL}


def detect(config: "Config") -> list[Spec]:
    """The backends that were asked for, or else those that this host shows signs of."""
    if config.backends:
        return [SPECS[name] for name in dict.fromkeys(config.backends)]
    if found := [spec for spec in SPECS.values() if spec.found(config)]:
        return found
    cure = next(filter(None, (spec.not_running() for spec in SPECS.values())), None)
    raise EvrmError(
        cure
        or "found no Docker, Podman, libvirt or Kubernetes on this host; start one, set"
        " DOCKER_HOST or LIBVIRT_DEFAULT_URI, pass --backend systemd for services or"
        " --backend cgroup for plain cgroups, or try `evrm demo`"
    )


def open_all(config: "Config") -> tuple[list[Backend], dict[str, EvrmError]]:
    """Those that opened, and by name why the others did not."""
    backends, errors = [], {}
    for spec in detect(config):
        try:
            backends.append(spec.open(config))
        except EvrmError as error:
            errors[spec.name] = error
    return backends, errors


def passed_over(config: "Config") -> dict[str, str]:
    return {
        name: note for spec in detect(config) for name, note in spec.passed_over(config).items()
    }


def reopen_executor(name: str, config: "Config", endpoint: str) -> Executor:
    """The executor for the engine that a journal entry names."""
    if name not in SPECS:
        raise EvrmError(f"this EVRM has no backend {name!r}; restore with the release that ran")
    section = getattr(config, name)
    return SPECS[name].open_executor(config.model_copy(update={name: section.at(endpoint)}))
