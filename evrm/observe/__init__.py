"""Watching the loop: the recording and the metrics."""

from pathlib import Path

from evrm.config.schema import Config
from evrm.daemon.snapshot import Observer


def open_observers(config: Config, state_dir: Path) -> list[Observer]:
    return []
