"""The part of the Python API that talks to a running daemon."""

import math
import numbers
import os
from collections.abc import Iterable
from pathlib import Path

from evrm.core.errors import EvrmError
from evrm.daemon.control import ask, default_state_dir

_MOST_AT_ONCE = 2000  # a request to the daemon has a size limit


def push_latency(
    name: str, seconds: float | Iterable[float], *, state_dir: Path | str | None = None
) -> None:
    """Tell the daemon an instance's latency: the quantile, or a list of single requests'."""
    folder = Path(state_dir or os.environ.get("EVRM_STATE_DIR") or default_state_dir())
    if isinstance(seconds, Iterable) and not isinstance(seconds, str | bytes):
        each_s = list(map(_checked, seconds))
        for first in range(0, len(each_s), _MOST_AT_ONCE):
            ask(folder, "latency", name=name, seconds=each_s[first : first + _MOST_AT_ONCE])
    else:
        ask(folder, "latency", name=name, seconds=_checked(seconds))


def _checked(seconds: object) -> float:
    if isinstance(seconds, numbers.Real) and 0 <= float(seconds) < math.inf:
        return float(seconds)
    raise EvrmError(f"{str(seconds)[:40]!r} is not a latency; give seconds, as in 0.012")
