"""Giving every page of the stack the same past, whatever the run before did to it."""

import contextlib
import os
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from evrm_bench.stack import host
from evrm_bench.stack.services import Running

_READ_IN_CGROUP = 'echo 0 > "$0/cgroup.procs" && cd "$1" && find . -type f | xargs -P4 -n500 cat'


def reset(stack: Sequence[Running]) -> None:
    """Move everything out and back in. Bringing back only what is out would leave pages sorted."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(_evict, stack))
        reading = [pool.submit(_read_files, each) for each in stack if each.cached]
        host.empty_swap()
        for each in reading:
            each.result()


def _evict(each: Running) -> None:
    # This also drops cache that is charged to another cgroup, and the records of past evictions.
    for folder, _, names in os.walk(each.folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                file = os.open(f"{folder}/{name}", os.O_RDONLY)
                os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
                os.close(file)
    # It reports falling short, since the kernel's own memory stays.
    with contextlib.suppress(BlockingIOError):
        (each.cgroup / "memory.reclaim").write_text((each.cgroup / "memory.current").read_text())


def _read_files(each: Running) -> None:
    """Cache is charged to whoever reads it first. `docker exec` would do, but is slow."""
    argv = ["sh", "-c", _READ_IN_CGROUP, str(each.cgroup), str(each.cached)]
    subprocess.run(argv, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
