"""Half the CPUs for the services and their clients, and half for the contender and the benchmark.

In a guest, waking a thread on another CPU waits for the host's scheduler, which can take longer
than the request does.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

_CPUS = sorted(os.sched_getaffinity(0))
SERVING, MANAGING = set(_CPUS[len(_CPUS) // 2 :]), set(_CPUS[: len(_CPUS) // 2] or _CPUS)


def pin(pids: Iterable[int], cpus: set[int]) -> None:
    for pid in pids:
        for thread in Path(f"/proc/{pid}/task").glob("*"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), cpus)


@contextlib.contextmanager
def managing_from(pids: Iterable[int]) -> Iterator[None]:
    pin([os.getpid(), *pids], MANAGING)
    try:
        yield
    finally:
        pin([os.getpid()], set(_CPUS))
