"""The connection to a Docker engine, shared in kind by its monitor and executor."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import docker
import docker.errors
import docker.utils
import requests
import urllib3

from evrm.errors import EngineError, GoneError

DEFAULT_URL = "unix:///var/run/docker.sock"
TIMEOUT_S = 5


def connect(url: str) -> Any:
    """The SDK's low-level client, with TLS settings from the environment."""
    with engine_errors(url):
        options = docker.utils.kwargs_from_env(environment={**os.environ, "DOCKER_HOST": url})
        client = docker.APIClient(**options, version="auto", timeout=TIMEOUT_S, max_pool_size=40)
    # Scanning the environment for proxies is a third of a call's cost, and no use on a socket.
    client.trust_env = not url.startswith("unix:")
    return client


@contextmanager
def engine_errors(url: str) -> Iterator[None]:
    """Turn the SDK's exceptions into ours."""
    try:
        yield
    except docker.errors.NotFound:
        raise GoneError("the container is gone") from None
    except docker.errors.APIError as error:
        if "marked for removal" in str(error.explanation):
            raise GoneError("the container is being removed") from None
        raise EngineError(f"Docker refused: {' '.join(str(error.explanation).split())}") from None
    except (
        docker.errors.DockerException,
        requests.RequestException,
        urllib3.exceptions.HTTPError,
        OSError,
    ) as error:
        if "Permission" in str(error):
            text = f"no permission to use Docker at {url}; run as root"
        elif "timed out" in str(error).lower():
            text = f"Docker at {url} did not answer within {TIMEOUT_S} s; check the engine"
        else:
            text = f"cannot reach Docker at {url}; start it, or set DOCKER_HOST"
        raise EngineError(text) from None
