"""The [gpu] section."""

from pathlib import Path
from typing import Annotated

from pydantic import Field, field_validator

from evrm.config.base import Seconds, Section

_LONGEST_FOLDER_BYTES = 90  # the kernel limits the length of a socket's path


class GpuConfig(Section):
    folder: Path = Path("/run/evrm-gpu")
    idle_after: Annotated[Seconds, Field(ge=1)] = 30.0

    @field_validator("folder")
    @classmethod
    def _fit_for_a_socket(cls, folder: Path) -> Path:
        name = bytes(folder)
        if not folder.is_absolute() or len(name) > _LONGEST_FOLDER_BYTES or b"\0" in name:
            raise ValueError(
                f"must be a full path of at most {_LONGEST_FOLDER_BYTES} bytes, like /run/evrm-gpu"
            )
        return folder
