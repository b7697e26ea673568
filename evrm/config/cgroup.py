"""The [cgroup] section."""

from pydantic import field_validator

from evrm.config.base import BackendSection


class CgroupConfig(BackendSection):
    ADDRESS = "root"

    root: str | None = None

    @field_validator("root")
    @classmethod
    def _absolute(cls, root: str | None) -> str | None:
        if root is not None and (not root.startswith("/") or "\0" in root):
            raise ValueError("must be a full path, such as /sys/fs/cgroup/jobs")
        return root
