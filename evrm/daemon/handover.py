"""What a daemon leaves for its successor: shares, history and who is paused."""

import contextlib
import json
import logging
import time
from pathlib import Path

import safetensors
import safetensors.numpy

from evrm.calculator.inheritance import Inheritance
from evrm.core.errors import EvrmError
from evrm.core.resources import COMMON
from evrm.daemon.controller import Controller

log = logging.getLogger(__name__)

VERSION = "1"
FILE = "handover.safetensors"
_GOOD_FOR_S = 300


def save(controller: Controller, state_dir: Path) -> None:
    left = controller.allocator.bequeath()
    about = {
        "time": time.time(),
        "resources": left.resources,
        "slots": left.keys,
        "paused": sorted(controller.paused),
        "shares": left.shares,
    }
    metadata = {"version": VERSION, "about": json.dumps(about)}
    try:
        data = safetensors.numpy.save(left.history, metadata)
        (state_dir / FILE).write_bytes(data)
    except OSError as error:
        raise EvrmError(f"cannot write {state_dir / FILE}: {error.strerror}; free space") from None


def load(controller: Controller, state_dir: Path) -> None:
    """Without a usable file the daemon starts from the limits in force, which is safe too."""
    path = state_dir / FILE
    if not path.exists():
        return
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata, names = file.metadata(), file.keys()
            about = json.loads(metadata["about"])
            if metadata["version"] != VERSION or abs(time.time() - about["time"]) > _GOOD_FOR_S:
                raise ValueError("too old, or from a newer EVRM")
            arrays = {name: file.get_tensor(name).copy() for name in names}
        rows = about.get("resources", COMMON)  # the first release had no others
        controller.allocator.inherit(Inheritance(rows, about["slots"], about["shares"], arrays))
        controller.paused = frozenset(about["paused"])
        log.info("took over from the last daemon", extra={"instances": len(about["slots"])})
    except (safetensors.SafetensorError, OSError, ValueError, LookupError, TypeError) as error:
        log.warning("starting without the last daemon's history", extra={"error": error})
    with contextlib.suppress(OSError):
        path.unlink()
