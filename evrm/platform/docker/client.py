"""The connection to Docker, or to Podman through its Docker-compatible API."""

import errno
import os
import re
import resource
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import docker
import docker.constants
import docker.errors
import docker.utils
import requests
import urllib3

from evrm.core.errors import EngineError, GoneError

DEFAULT_URL = "unix:///var/run/docker.sock"
TIMEOUT_S = 5

_DESCRIPTION_TIMEOUT_S = 30  # to describe itself, Podman asks the package manager
_FIRST_PODMAN = (5, 1)  # it gained the update call, and began to store and announce updates
_names: dict[str, str] = {}  # what the engine at each address has said that it is


class _Client(docker.APIClient):  # type: ignore[misc]
    def _get(self, url: str, **options: Any) -> Any:
        if url.endswith(("/info", "/version")):
            options["timeout"] = _DESCRIPTION_TIMEOUT_S
        return super()._get(url, **options)


def connect(url: str) -> Any:
    """The SDK's low-level client, with TLS settings from the environment."""
    with engine_errors(url):
        options = docker.utils.kwargs_from_env(environment={**os.environ, "DOCKER_HOST": url})
        options |= {"timeout": TIMEOUT_S, "max_pool_size": 40}
        any_version = docker.constants.DEFAULT_DOCKER_API_VERSION
        with closing(_Client(**options, version=any_version)) as first:
            first._get(f"{first.base_url}/_ping")  # a frozen engine is not waited for any longer
            version = first.version(api_version=False)
        if not (isinstance(version, dict) and version.get("ApiVersion")):
            raise EngineError(f"{url} is neither Docker nor Podman; check DOCKER_HOST")
        client = _Client(**options, version=version["ApiVersion"])
    podman = any("Podman" in part["Name"] for part in version.get("Components") or ())
    _names[url] = "Podman" if podman else "Docker"
    if podman and tuple(map(int, re.findall(r"\d+", version["Version"])[:2])) < _FIRST_PODMAN:
        raise EngineError(
            f"Podman {version['Version']} at {url} has no working call to change a container's"
            " limits; upgrade to Podman 5.1 or later"
        )
    if podman:
        # It closes a connection after ten idle seconds, and a call sent just then would fail.
        client.headers["Connection"] = "close"
    # Scanning the environment for proxies is a third of a call's cost, and no use on a socket.
    client.trust_env = not url.startswith("unix:")
    return client


def engine_name(url: str) -> str:
    """Docker or Podman. Until the engine has answered, its address is the only hint."""
    return _names.get(url) or ("Podman" if url.endswith("podman.sock") else "Docker")


@contextmanager
def engine_errors(url: str) -> Iterator[None]:
    """Turn the SDK's exceptions into ours."""
    try:
        yield
    except docker.errors.NotFound:
        raise GoneError("the container is gone") from None
    except docker.errors.APIError as error:
        reason = " ".join(str(error.explanation).split())
        if "marked for removal" in reason or "is being removed" in reason:
            raise GoneError("the container is being removed") from None
        raise EngineError(f"{engine_name(url)} refused: {reason}") from None
    except (
        docker.errors.DockerException,
        requests.RequestException,
        urllib3.exceptions.HTTPError,
        OSError,
    ) as error:
        raise EngineError(_unreachable(url, str(error))) from None


def _unreachable(url: str, cause: str) -> str:
    """The SDK wraps the system's error several times over, so only its text is left to go by."""
    name = engine_name(url)
    if os.strerror(errno.ENFILE) in cause:
        return f"the host has no file descriptor left for a call to {name}; raise fs.file-max"
    if os.strerror(errno.EMFILE) in cause:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return (
            f"the limit of {limit} open files leaves none for a call to {name};"
            " raise it with LimitNOFILE= or ulimit -n"
        )
    if "Permission" in cause:
        return f"no permission to use {name} at {url}; run as root"
    if "timed out" in cause.lower():
        return f"{name} at {url} did not answer within {TIMEOUT_S} s; check the engine"
    user = " --user" * ("/run/user/" in url)
    start = f"run `systemctl{user} enable --now podman.socket`" if name == "Podman" else "start it"
    return f"cannot reach {name} at {url}; {start}, or set DOCKER_HOST"
