"""The [docker] section."""

from typing import Literal

from evrm.config.base import Section


class DockerConfig(Section):
    url: str | None = None  # DOCKER_HOST wins over it
    cpu_writes: Literal["engine", "cgroup"] = "engine"
    update_gpu_containers: bool = False
