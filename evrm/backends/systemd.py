"""Services and scopes under systemd."""

import os
import shlex
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from evrm.backends import exact
from evrm.backends.spec import Size, Spec
from evrm.core.contracts import Capabilities, Executor, Monitor
from evrm.core.errors import EvrmError

if TYPE_CHECKING:
    from evrm.config.schema import Config


def _open_executor(config: "Config") -> Executor:
    from evrm.executor.systemd.executor import SystemdExecutor
    from evrm.platform.systemd import Bus

    return SystemdExecutor(Bus())


def _open_monitor(config: "Config", executor: Executor | None = None) -> Monitor:
    from evrm.monitor.systemd import SystemdMonitor
    from evrm.platform.systemd import Bus

    if os.geteuid() and not config.dry_run:
        raise EvrmError("only root may change units; run as root, or use `evrm run --dry-run`")
    return SystemdMonitor(Bus())


def _systemctl(sizes: Sequence[Size]) -> str:
    lines = ["# These outlast a reboot, except on a scope or another transient unit."]
    for size in sizes:
        words = ["systemctl set-property --", shlex.quote(size.name)]
        words.append(f"CPUWeight={size.weight * 100:.0f}")
        words.append(f"CPUQuota={size.cores * 100:.0f}%" if size.cores else "CPUQuota=")
        words += [f"MemoryMax={size.memory_mib}M"] if size.memory_mib else []
        lines.append(" ".join(words) + "  # was short" * size.was_short)
    return "\n".join(lines)


SPEC = Spec(
    name="systemd",
    can=Capabilities(weights=True, processes=True),
    found=lambda config: False,  # nearly every host has it, and few want their services managed
    open_executor=_open_executor,
    open_monitor=_open_monitor,
    opt_in="",
    limits_title="systemctl",
    write_limits=_systemctl,
    passed_over=lambda config: exact.note("systemd", partial(_open_monitor, config), config),
)
