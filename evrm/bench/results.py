"""Runs as stored: one JSON file each, so that a results folder can be resumed or merged."""

import hashlib
import math
import re
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from evrm.errors import EvrmError


class Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Track(Record):
    """One tenant's resource over time. None is unknown, or no limit."""

    use: list[float | None] = []
    share: list[float | None] = []
    ceiling: list[float | None] = []

    def add(self, use: float, share: float, ceiling: float) -> None:
        for series, value in ((self.use, use), (self.share, share), (self.ceiling, ceiling)):
            series.append(float(f"{value:.4g}") if math.isfinite(value) else None)


class JobRecord(Record):
    tenant: str
    tool: str
    start_s: float
    seconds: float | None
    problem: str | None


class Measures(Record):
    """A run with a problem has no figures."""

    problem: str | None = None
    figures: dict[str, float] = {}
    oom_kills: int = 0
    failed_requests: int = 0
    deciders: list[str] = []
    jobs: list[JobRecord] = []
    time_s: list[float] = []
    tracks: dict[str, dict[str, Track]] = {}


class Setting(Record):
    """What runs must have in common to be compared."""

    scenario: str
    about: str
    metric: Literal["seconds", "p99_s", "short_s"]
    workload: str  # a digest of the scenario, less its list of policies
    scale: float
    tools: list[str]
    host: str


class Run(Measures):
    version: Literal[1] = 1
    setting: Setting
    policy: str
    model: str | None  # a digest of the model, where one decides
    round: int
    started_unix_s: float
    wall_s: float  # with setting up and clearing away


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def run_name(scenario: str, policy: str, round: int) -> str:
    readable = re.sub(r"[^\w.=]+", "-", f"{scenario} {policy}", flags=re.A)[:100]
    return f"{readable}-{digest(f'{scenario} {policy}'.encode())[:4]}-{round}"


def save_run(folder: Path, run: Run) -> None:
    path = folder / "runs" / f"{run_name(run.setting.scenario, run.policy, run.round)}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".part").write_text(run.model_dump_json(), "utf-8")
    path.with_suffix(".part").replace(path)


def load_runs(folder: Path) -> list[Run]:
    runs = []
    for path in folder.glob("runs/*.json"):
        try:
            runs.append(Run.model_validate_json(path.read_bytes()))
        except (OSError, ValidationError):
            raise EvrmError(f"{path} is damaged, or from another version; remove it") from None
    for run in runs:
        check_comparable(folder, runs, run.setting, run.model)
    return sorted(runs, key=lambda run: run.started_unix_s)


def check_comparable(folder: Path, runs: list[Run], setting: Setting, model: str | None) -> None:
    for run in runs:
        if run.setting.scenario != setting.scenario:
            continue
        differing = [k for k, v in setting if v != getattr(run.setting, k) and k != "about"]
        differing += ["model"] * bool(model and run.model and model != run.model)
        if differing:
            raise EvrmError(
                f"{folder} has runs of {setting.scenario} that differ in {differing[0]};"
                " keep them in separate folders (--out)"
            )
