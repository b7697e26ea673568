"""Making an instance the first that the kernel kills when the whole host runs out of memory.

The knob is the highest `oom_score_adj` among its processes. Only those that have it are changed,
so a process that the owner has ranked lower, such as PostgreSQL's postmaster, keeps its place.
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
    """None where its processes are out of reach, or its owner has protected them all."""
    return {SCORE: max(scores)} if scores and max(scores) >= 0 else {}


def is_first(settings: Settings) -> bool | None:
    return settings[SCORE] == _FIRST if SCORE in settings else None


def plan(target: Target, original: Settings, now: Settings, scores: frozenset[int]) -> Settings:
    if SCORE not in now or MEMORY not in target.share:
        return {}
    if target.first_victim:  # again whenever a process has joined, as with `docker exec`
        unmarked = now[SCORE] != _FIRST or original[SCORE] in scores - {_FIRST}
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
    found = _by_file(cgroup)
    highest = max(set(found.values()) - {_FIRST}, default=None) if score == _FIRST else _FIRST
    # A child that is forked meanwhile has its parent's old score, so look until none is left.
    for _ in range(3):
        for path in [path for path, value in found.items() if value == highest]:
            try:
                path.write_text(str(score))
            except (FileNotFoundError, ProcessLookupError):
                continue
            except OSError as error:
                raise EngineError(f"cannot set its {SCORE} to {score}: {error.strerror}") from None
        if highest not in (found := _by_file(cgroup)).values():
            return


def _by_file(cgroup: CgroupPaths) -> dict[Path, int]:
    scores, top = {}, cgroup.folder("memory")
    for folder, _, _ in os.walk(top) if top else ():
        for pid in (read_text(Path(folder, "cgroup.procs")) or "").split():
            # A process outside our PID namespace is listed as 0, and has no such file.
            path = Path("/proc", pid, SCORE)
            if (text := read_text(path)) and os.access(path, os.W_OK):
                scores[path] = int(text)
    return scores
