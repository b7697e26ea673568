"""`evrm run` and `evrm restore`."""

import contextlib
import math
import os
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from evrm.backends import SPECS, open_all, passed_over
from evrm.cli.common import (
    ConfigOption,
    Format,
    FormatOption,
    StateDirOption,
    find_state_dir,
    print_json,
)
from evrm.core.errors import EvrmError
from evrm.core.units import parse_seconds, printable

if TYPE_CHECKING:
    from evrm.config.schema import Config
    from evrm.core.contracts import Backend

# Typer takes the choices of a repeated option only from an enum.
_BackendChoice = StrEnum("_BackendChoice", list(SPECS))  # type: ignore[misc]
BackendOption = Annotated[
    list[_BackendChoice] | None,
    typer.Option("--backend", help="May be repeated. By default, what the host has."),
]


def _text(flag: str, metavar: str, help: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(flag, metavar=metavar, help=help)
    return option


def run(
    config: ConfigOption = None,
    backend: BackendOption = None,
    manage: Annotated[
        list[str] | None,
        _text("--manage", "GLOB", "Opt in by name, beside the label evrm.enable=true."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Decide, but change nothing.")] = False,
    pool: Annotated[
        str | None,
        _text("--pool", "SIZES", "What may be handed out. By default, the host's spare capacity."),
    ] = None,
    policy: Annotated[
        str | None, _text("--policy", "NAME", "ddpg (the default), threshold, static, ...")
    ] = None,
    model: Annotated[
        Path | None, _text("--model", "FILE", "A trained model. By default, the shipped one.")
    ] = None,
    objective: Annotated[
        str | None, _text("--objective", "NAME", "performance, balanced (the default) or density.")
    ] = None,
    duration: Annotated[
        str | None, _text("--duration", "TIME", "Stop and restore after this long.")
    ] = None,
    state_dir: StateDirOption = None,
    listen: Annotated[
        str | None, _text("--listen", "HOST:PORT", "Serve /metrics and /healthz.")
    ] = None,
    log_format: Annotated[
        str | None, _text("--log-format", "NAME", "text (the default) or json.")
    ] = None,
) -> None:
    """Manage the opted-in instances, and restore their limits on the way out.

    \b
    evrm run --dry-run --manage 'web-*'
    evrm run --pool cpu=1.5,memory=2GiB,net=100Mbit
    """
    from evrm.daemon import signals

    signals.block()  # before any import can start a thread

    from evrm.config.load import load_config, parse_pool
    from evrm.daemon import restart, stderr
    from evrm.daemon.lifecycle import Daemon, Ending

    try:
        duration_s = parse_seconds(duration) if duration else math.inf
    except ValueError as error:
        raise EvrmError(f"--duration: {error}") from None
    flags = {
        "backends": [name.value for name in backend or ()],
        "manage": manage,
        "dry_run": dry_run,
        "pool": parse_pool(pool),
        "policy": policy,
        "model": model,
        "objective": objective,
        "listen": listen,
        "log": {"format": log_format} if log_format else {},
    }
    os.umask(0o077)
    stderr.never_block()

    def find_folder() -> tuple[Path, "Config"]:
        return _whatever_the_config(state_dir, config, {"backends": flags["backends"]})

    def new_daemon() -> Daemon:
        folder = find_state_dir(state_dir, config)
        return Daemon(lambda: load_config(config, flags), open_backends, folder)

    ending = restart.run(new_daemon, find_folder, duration_s)
    raise typer.Exit(ending is Ending.LEFT_DIFFERENT)


def open_backends(config: "Config") -> list["Backend"]:
    if "sim" in config.backends:
        from evrm_envs.backend import sim_backend

        if set(config.backends) != {"sim"}:
            raise EvrmError("the simulated host cannot share a pool; pass --backend sim alone")
        return [sim_backend()]
    backends, errors = open_all(config)
    # One that was merely found, and does not work, is no reason to leave the others unmanaged.
    if errors and (config.backends or not backends):
        raise next(iter(errors.values()))
    for skipped in errors.values():
        print(f"evrm: going on without one backend: {skipped}", file=sys.stderr)
    for note in passed_over(config).values():
        print(f"evrm: {note}", file=sys.stderr)
    return backends


def restore(
    state_dir: StateDirOption = None,
    config: ConfigOption = None,
    backend: BackendOption = None,
    format: FormatOption = Format.table,
) -> None:
    """Give the owners' settings back after a crash. Safe to repeat, and with nothing to do.

    \b
    evrm restore
    evrm restore --backend kubernetes     its originals are kept in the cluster
    """
    from evrm.daemon import stderr
    from evrm.daemon.journal import FILES
    from evrm.daemon.logs import set_up_logging
    from evrm.daemon.restore import restore_folder

    stderr.never_block()
    flags = {"backends": [name.value for name in backend or ()]}
    folder, settings = _whatever_the_config(state_dir, config, flags)
    set_up_logging(settings.log)
    os.umask(0o077)
    outcomes, damaged = restore_folder(folder, settings)
    if format is Format.json:
        print_json({"instances": [vars(outcome) for outcome in outcomes]})
    else:
        for outcome in outcomes:
            print(printable(f"{outcome.name}: {'; '.join(outcome.left_different) or 'restored'}"))
        if not outcomes and len(damaged) < len(FILES):
            print("nothing to restore")
    if len(damaged) == len(FILES):
        raise EvrmError(
            f"both journal files in {folder} were damaged and are set aside as *.damaged;"
            " check the limits of instances not listed by hand"
        )
    if any(outcome.left_different for outcome in outcomes):
        raise EvrmError("some settings are left different; run `evrm restore` again later")


def _whatever_the_config(
    state_dir: Path | None, config: Path | None, flags: dict[str, Any]
) -> tuple[Path, "Config"]:
    """The state folder and the settings for a restore, which a broken config must not stop."""
    from evrm.config.load import load_config, read_toml

    try:
        settings = load_config(config, flags)
    except EvrmError as error:
        print(printable(f"evrm: going on without the config: {error}"), file=sys.stderr)
        settings = load_config(None, flags)
        with contextlib.suppress(EvrmError, TypeError):
            state_dir = state_dir or (config and read_toml(config).get("state_dir"))
    return find_state_dir(state_dir or settings.state_dir), settings
