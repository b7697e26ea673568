"""Progress of a long command, on stderr."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_LOG_EVERY_S = 10.0


@contextmanager
def progress(quiet_s: float = 0.0) -> Iterator[Callable[[str, int, int], None]]:
    """Gives a function of (stage, done, in all): a bar on a terminal, else a line now and then.

    Work that ends within `quiet_s` gives no line.
    """
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task("starting", total=None)
            yield lambda stage, done, count: bar.update(
                task, description=stage, completed=done, total=count
            )
        return

    last_stage, last_s, began_s = "", 0.0, time.monotonic()

    def log(stage: str, done: int, count: int) -> None:
        nonlocal last_stage, last_s
        if time.monotonic() - began_s < quiet_s:
            return
        if stage != last_stage or time.monotonic() - last_s >= _LOG_EVERY_S:
            print(f"{stage}: {done} of {count}", file=sys.stderr, flush=True)
            last_stage, last_s = stage, time.monotonic()

    yield log
