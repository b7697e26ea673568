"""The [docker] section."""

from typing import Literal

from evrm.config.base import BackendSection


class DockerConfig(BackendSection):
    VARIABLE = "DOCKER_HOST"

    url: str | None = None
    cpu_writes: Literal["engine", "cgroup"] = "engine"
    update_gpu_containers: bool = False
