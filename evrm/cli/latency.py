"""`evrm latency`."""

import sys
from typing import Annotated

import typer

from evrm.cli.host import ConfigOption, StateDirOption, find_state_dir
from evrm.core.errors import EvrmError
from evrm.core.text import decode
from evrm.core.units import parse_seconds


def latency(
    name: Annotated[str, typer.Argument(metavar="NAME", help="As `evrm status` shows it.")],
    values: Annotated[
        list[str], typer.Argument(metavar="TIME...", help="Such as 12ms, or - for standard input.")
    ],
    requests: Annotated[
        bool, typer.Option("--requests", help="Each time is one request's, and not the quantile.")
    ] = False,
    state_dir: StateDirOption = None,
    config: ConfigOption = None,
) -> None:
    """Tell the daemon the latency of an instance that has a target.

    One time is the target's quantile as you have measured it, and counts for the target's window.

    \b
    evrm latency db 12ms
    evrm latency db --requests 3ms 2.1ms 14ms
    """
    from evrm.client import push_latency

    texts = decode(sys.stdin.buffer.read()).text.split() if values == ["-"] else values
    try:
        seconds = list(map(parse_seconds, texts))
    except ValueError as error:
        raise EvrmError(str(error)) from None
    if not requests and len(seconds) != 1:
        raise EvrmError("give one time, the quantile; or pass --requests with each request's")
    push_latency(
        name, seconds if requests else seconds[0], state_dir=find_state_dir(state_dir, config)
    )
