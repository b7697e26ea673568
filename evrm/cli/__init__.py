"""The `evrm` command. Commands import what they need when they run, so that help is quick."""

import io
import os
import sys
from typing import Annotated

import typer

from evrm import __version__
from evrm.cli import run, status, traces
from evrm.errors import EvrmError
from evrm.units import printable

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

for command in (run.run, status.status, run.restore, traces.traces):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"evrm {__version__}")
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Re-divide a host's CPU, memory and bandwidth among containers, guests and pods.

    \b
    evrm demo              see it work on a simulated host
    evrm doctor            check this host
    evrm run --dry-run     watch it advise, changing nothing
    """


def main() -> None:
    # The actor is tiny: BLAS threads would only spin.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="evrm")
    except EvrmError as error:
        sys.exit(f"evrm: {printable(str(error))}")
