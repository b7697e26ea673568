"""Watching the loop: the recording, the metrics, and the views made from them."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from evrm.config.schema import Config
    from evrm.daemon.snapshot import Observer


def open_observers(config: "Config", state_dir: Path) -> "list[Observer]":
    from evrm.observe.recorder import Recorder
    from evrm.observe.store import FOLDER

    observers: list[Observer] = []
    if config.recording.enable:
        observers.append(Recorder(state_dir / FOLDER, config.recording.max_size))
    return observers
