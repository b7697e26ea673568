"""The engine's update call."""

from collections.abc import Mapping
from typing import Any

from evrm.docker_client import engine_errors
from evrm.errors import EngineError
from evrm.monitor.cgroup import CgroupPaths


class Updates:
    def __init__(self, client: Any, url: str) -> None:
        self._client, self._url = client, url

    def post(
        self,
        id: str,
        body: Mapping[str, Any],
        planned_on: Mapping[str, Any] | None,
        cgroup: CgroupPaths | None,
    ) -> None:
        """`planned_on` is the container's HostConfig as it was read before `body` was made."""
        with engine_errors(self._url):
            # The SDK's own update call lacks NanoCpus.
            url = self._client._url("/containers/{0}/update", id)
            reply = self._client._result(self._client._post_json(url, data=body), json=True)
        dropped = [text for text in reply.get("Warnings") or () if "discarded" in text]
        if dropped:
            raise EngineError(f"Docker dropped a setting: {dropped[0]}")

    def close(self) -> None:
        """End what was started for the updates."""
