"""Containers of our own on the local Docker engine, from an image of our own."""

import contextlib
import os
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from evrm.core.errors import EvrmError, GoneError
from evrm.platform.cgroup import CgroupPaths, find_cgroup
from evrm.platform.docker.client import DEFAULT_URL, connect, engine_errors
from evrm_bench.images import HOST_FOLDERS, busybox_tar

_LABEL = "org.evrm.bench"


@dataclass(frozen=True)
class Started:
    id: str
    attrs: dict[str, Any]
    cgroup: CgroupPaths


class Engine:
    """The image and the network are named `prefix`, and the containers `prefix-NAME`."""

    backend = "docker"

    def __init__(self, prefix: str) -> None:
        self._url = os.environ.get("DOCKER_HOST") or DEFAULT_URL
        self._prefix, self._image = prefix, busybox_tar()

    @contextlib.contextmanager
    def open(self, timeout_s: float) -> Iterator[None]:
        if not self._url.startswith("unix:"):
            raise EvrmError(f"{self._url} is not a local engine; run evrm bench on its host")
        with connect(self._url) as api:
            self._api, api.timeout = api, timeout_s
            with engine_errors(self._url):
                api.import_image_from_data(self._image, self._prefix, changes=[f"LABEL {_LABEL}=1"])
            try:
                yield
            finally:
                self._discard(api.remove_image, self._prefix)

    @contextlib.contextmanager
    def network(self) -> Iterator[None]:
        with engine_errors(self._url):
            labels = {_LABEL: "1"}
            made = self._api.create_network(self._prefix, "bridge", internal=True, labels=labels)
        try:
            # Without the bridge here, a container's address could be some other machine's.
            if f"br-{made['Id'][:12]}" not in dict(socket.if_nameindex()).values():
                raise EvrmError(
                    "the engine's networks are out of reach; run evrm bench in the network"
                    " namespace of an engine that runs as root"
                )
            yield
        finally:
            self._discard(self._api.remove_network, made["Id"])

    def start(
        self,
        name: str,
        command: Sequence[str],
        folders: Iterable[Path],
        environment: dict[str, str] | None = None,
        user: str | None = None,
        **host_config: Any,
    ) -> Started:
        """The container sees the host's programs and `folders`, read-only."""
        mounts = [
            {"Type": "bind", "Source": str(path), "Target": str(path), "ReadOnly": True}
            for path in sorted({*map(Path, HOST_FOLDERS), *folders})
            if path.exists()
        ]
        with engine_errors(self._url):
            container_id = self._api.create_container(
                self._prefix,
                command,
                name=f"{self._prefix}-{name}",
                hostname="localhost",
                environment=environment,
                user=user,
                labels={_LABEL: "1"},
                host_config=self._api.create_host_config(mounts=mounts, **host_config),
            )["Id"]
            self._api.start(container_id)
            attrs = self._api.inspect_container(container_id)
        if not attrs["State"]["Running"]:
            raise EvrmError(f"{name} ended as it started: {self.last_words(container_id)}")
        if not (cgroup := find_cgroup(attrs["State"]["Pid"], container_id)):
            raise EvrmError("the containers' cgroups are out of reach; run evrm bench on the host")
        return Started(container_id, attrs, cgroup)

    def execute(self, container_id: str, script: str) -> tuple[int, str]:
        """The exit status and the output of a shell script."""
        with engine_errors(self._url):
            made = self._api.exec_create(container_id, ["/bin/sh", "-c", script])
            output = self._api.exec_start(made).decode(errors="replace")
            status = self._api.exec_inspect(made)["ExitCode"]
        return (-1 if status is None else status), output

    def last_words(self, container_id: str) -> str:
        with engine_errors(self._url):
            return " ".join(self._api.logs(container_id).decode(errors="replace").split())[-200:]

    def remove(self, names: Iterable[str]) -> None:
        remove = partial(self._discard, self._api.remove_container, force=True)
        with ThreadPoolExecutor(4) as pool:  # not `map`, which cancels the rest when one fails
            removals = [pool.submit(remove, f"{self._prefix}-{name}") for name in names]
        for removal in removals:
            removal.result()

    def _discard(self, remove: Callable[..., Any], name: str, **options: bool) -> None:
        with contextlib.suppress(GoneError), engine_errors(self._url):
            remove(name, **options)
