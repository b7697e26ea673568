"""Options and output that the commands share."""

import json
import os
import sys
from collections.abc import Iterable, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from evrm.core.units import printable


class Format(StrEnum):
    table = "table"
    json = "json"


FormatOption = Annotated[Format, typer.Option("--format", help="JSON is in base units.")]
ConfigOption = Annotated[
    Path | None,
    typer.Option("--config", envvar="EVRM_CONFIG", metavar="FILE", help="A TOML config file."),
]
StateDirOption = Annotated[
    Path | None,
    typer.Option(
        "--state-dir",
        envvar="EVRM_STATE_DIR",
        metavar="DIR",
        help="The daemon's folder: /var/lib/evrm for root, else ~/.local/state/evrm.",
    ),
]


def find_state_dir(given: Path | None, config: Path | None = None) -> Path:
    if given is None and config is not None:
        from evrm.config.load import load_config

        given = load_config(config).state_dir
    if given is not None:
        return given
    if os.geteuid() == 0:
        return Path("/var/lib/evrm")
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "evrm"


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2, allow_nan=False))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Cells are plain text, never markup. Piped output is neither wrapped nor coloured."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(Text(header), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)
