"""Making an instance the first that the kernel kills when the whole host runs out of memory.

The knob is the `oom_score_adj` that its processes have in common. A process that the owner has
protected with a negative score, such as PostgreSQL's postmaster, is left out and keeps its place.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from evrm.core.contracts import Settings, Target
from evrm.core.errors import DeferredError, EngineError, RefusedError
from evrm.core.resources import MEMORY
from evrm.platform.cgroup import CgroupPaths, read_text

SCORE = "oom_score_adj"
_FIRST = 1000


def read_scores(cgroup: CgroupPaths) -> frozenset[int]:
    return frozenset(_by_file(cgroup).values())


def knob(scores: frozenset[int]) -> Settings:
    """None for processes out of reach, all protected, or in an order that a mark would erase."""
    return {SCORE: max(scores)} if len(scores) == 1 or _FIRST in scores else {}


def is_first(settings: Settings) -> bool | None:
    return settings[SCORE] == _FIRST if SCORE in settings else None


def plan(target: Target, original: Settings, now: Settings, scores: frozenset[int]) -> Settings:
    if SCORE not in now or MEMORY not in target.share:
        return {}
    if target.first_victim:  # again whenever a process has joined, as with `docker exec`
        unmarked = original[SCORE] != _FIRST and bool({now[SCORE], *scores} - {_FIRST})
        return {SCORE: _FIRST} if unmarked else {}
    return {SCORE: original[SCORE]} if now[SCORE] != original[SCORE] else {}


@contextlib.contextmanager
def writing(cgroup: CgroupPaths | None, changes: Settings, now: Settings) -> Iterator[None]:
    """Around the write of a limit: the mark comes before a raise, and goes after a cut."""
    score = changes.get(SCORE) if cgroup else None
    if cgroup and score == _FIRST:
        _write(cgroup, _FIRST)
    try:
        yield
    except (DeferredError, RefusedError) as error:
        # The ledger takes it that nothing was written.
        if cgroup and score == _FIRST != now[SCORE] and not getattr(error, "landed", False):
            _write(cgroup, now[SCORE])
        raise
    if cgroup and score is not None and score != _FIRST:
        _write(cgroup, score)


def _write(cgroup: CgroupPaths, score: int) -> None:
    # A child that is forked meanwhile has its parent's old score, so look until none is left.
    for _ in range(3):
        found = _by_file(cgroup).items()
        if not (paths := [path for path, old in found if (old == _FIRST) != (score == _FIRST)]):
            return
        for path in paths:
            try:
                path.write_text(str(score))
            except (FileNotFoundError, ProcessLookupError):
                continue
            except OSError as error:
                raise EngineError(f"cannot set its {SCORE} to {score}: {error.strerror}") from None


def _by_file(cgroup: CgroupPaths) -> dict[Path, int]:
    scores, top = {}, cgroup.folder("memory")
    for folder, _, _ in os.walk(top) if top else ():
        for pid in (read_text(Path(folder, "cgroup.procs")) or "").split():
            # A process outside our PID namespace is listed as 0, and has no such file.
            path = Path("/proc", pid, SCORE)
            if (text := read_text(path)) and int(text) >= 0 and os.access(path, os.W_OK):
                scores[path] = int(text)
    return scores
