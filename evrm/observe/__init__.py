"""Watching the loop: the recording, the metrics, and the views made from them."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from evrm.config.schema import Config
    from evrm.daemon.snapshot import Observer


def open_observers(config: "Config", state_dir: Path) -> "list[Observer]":
    from evrm.observe.recorder import Recorder
    from evrm.observe.store import FOLDER

    recorder = Recorder(state_dir / FOLDER, config.recording.max_size)
    observers: list[Observer] = [recorder] if config.recording.enable else []
    if config.listen:
        from evrm.observe.metrics import Metrics

        observers.append(Metrics(config.listen, config.interval, lambda: recorder.fault))
    return observers
