"""`evrm run` and `evrm restore`."""

import contextlib
import math
import os
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, get_args

import typer

from evrm.backends import BackendName
from evrm.cli.common import (
    ConfigOption,
    Format,
    FormatOption,
    StateDirOption,
    find_state_dir,
    print_json,
)
from evrm.errors import EvrmError
from evrm.units import parse_seconds, printable

if TYPE_CHECKING:
    from evrm.backend import Backend
    from evrm.config.schema import Config

_SUCCESSOR = "EVRM_RESTARTED"

# Typer takes the choices of a repeated option only from an enum.
_BackendChoice = StrEnum("_BackendChoice", get_args(BackendName))  # type: ignore[misc]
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
    from evrm.config.load import load_config, parse_pool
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
    folder = find_state_dir(state_dir, config)
    try:
        ending = Daemon(lambda: load_config(config, flags), open_backends, folder).run(duration_s)
    except EvrmError as error:
        if os.environ.get(_SUCCESSOR):
            raise EvrmError(
                f"{error}. EVRM's limits are still in force: see `evrm restore`"
            ) from None
        raise
    if ending is Ending.RESTART:
        # The same process id, so a service manager sees no stop and runs no restore.
        os.execve(sys.executable, sys.orig_argv, os.environ | {_SUCCESSOR: "1"})
    raise typer.Exit(ending is Ending.LEFT_DIFFERENT)


def open_backends(config: "Config") -> list["Backend"]:
    from evrm.backends import detect, open_backend

    names = detect(config)
    if "sim" in names:
        from evrm_envs.backend import sim_backend

        if len(names) > 1:
            raise EvrmError("the simulated host cannot share a pool; pass --backend sim alone")
        return [sim_backend()]
    backends, errors = [], []
    for name in names:
        try:
            backends.append(open_backend(name, config))
        except EvrmError as error:
            errors.append(error)
    # One that was merely found, and does not work, is no reason to leave the others unmanaged.
    if errors and (config.backends or not backends):
        raise errors[0]
    for skipped in errors:
        print(f"evrm: going on without one backend: {skipped}", file=sys.stderr)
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
    from evrm.backends import open_executor
    from evrm.config.load import load_config, read_toml
    from evrm.daemon.journal import FILES, Journal
    from evrm.daemon.locks import Claims, own_state_dir
    from evrm.daemon.restore import Outcome, restore_all
    from evrm.logs import set_up_logging

    flags = {"backends": [name.value for name in backend or ()]}
    try:
        settings = load_config(config, flags)
    except EvrmError as error:  # a broken config is a likely reason to be here
        print(printable(f"evrm: going on without the config: {error}"), file=sys.stderr)
        settings = load_config(None, flags)
        with contextlib.suppress(EvrmError, TypeError):
            state_dir = state_dir or (config and read_toml(config).get("state_dir"))
    folder = find_state_dir(state_dir or settings.state_dir)
    set_up_logging(settings.log)
    os.umask(0o077)
    with contextlib.ExitStack() as stack:
        stack.enter_context(own_state_dir(folder))
        journal = stack.enter_context(contextlib.closing(Journal(folder)))
        executors, outcomes = {}, []
        if "kubernetes" in settings.backends:  # the journal names every other engine itself
            try:
                executors["kubernetes"] = open_executor("kubernetes", settings)
                stack.callback(executors["kubernetes"].close)
            except EvrmError as error:
                outcomes.append(Outcome("pods", "kubernetes", [str(error)]))
        claims = stack.enter_context(contextlib.closing(Claims()))
        outcomes += restore_all(journal, executors, settings, claims)
        damaged = list(journal.damaged)
        if damaged:
            journal.repair()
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
