"""The children of a cgroup v2 folder."""

import os
import shlex
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from evrm.backends import exact
from evrm.backends.spec import Size, Spec
from evrm.core.contracts import Capabilities, Executor, Monitor
from evrm.core.errors import EvrmError
from evrm.executor.scheduler import DEFAULT_PERIOD_US, quota_us

if TYPE_CHECKING:
    from evrm.config.schema import Config


def _root(config: "Config") -> Path:
    if not config.cgroup.root:
        raise EvrmError(
            'the cgroup backend has no root; put cgroup.root = "/sys/fs/cgroup/NAME" in the config'
        )
    return Path(os.path.realpath(config.cgroup.root))


def _open_executor(config: "Config") -> Executor:
    from evrm.executor.cgroup import CgroupExecutor

    return CgroupExecutor(_root(config))


def _open_monitor(config: "Config", executor: Executor | None = None) -> Monitor:
    from evrm.monitor.cgroup import CgroupMonitor

    return CgroupMonitor(_root(config), writes=not config.dry_run)


def _echoes(sizes: Sequence[Size]) -> str:
    lines = ["# Run these in cgroup.root. A memory limit under what is in use kills."]
    for size in sizes:
        folder, short = shlex.quote(size.name), "  # was short" * size.was_short
        quota = quota_us(size.cores, DEFAULT_PERIOD_US) if size.cores else "max"
        lines.append(f"echo {size.weight * 100:.0f} > {folder}/cpu.weight")
        lines.append(f"echo {quota} {DEFAULT_PERIOD_US} > {folder}/cpu.max{short}")
        if size.memory_mib:
            lines.append(f"echo {size.memory_mib}M > {folder}/memory.max{short}")
    return "\n".join(lines)


SPEC = Spec(
    name="cgroup",
    can=Capabilities(weights=True, restores_at_once=8, processes=True),
    found=lambda config: bool(config.cgroup.root),
    open_executor=_open_executor,
    open_monitor=_open_monitor,
    opt_in="",
    limits_title="Cgroup files",
    write_limits=_echoes,
    passed_over=lambda config: exact.note("cgroup", partial(_open_monitor, config), config),
)
