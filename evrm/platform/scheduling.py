"""Keeping our own threads out of the way of a service's requests."""

import contextlib
import ctypes
import os
import platform
import struct
from pathlib import Path

# Far longer than a service's. From Linux 6.12, a waking task pushes aside one with a longer slice.
_SLICE_NS = 30_000_000
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274, "riscv64": 274}  # glibc has it only from 2.41
_SCHED_ATTR = struct.Struct("IIQiIQQQ")


def give_way(thread_id: int = 0) -> None:
    """The thread keeps its part of the CPUs, but waits its turn. One that is not ordinary is left.

    Threads and processes that it starts inherit this.
    """
    with contextlib.suppress(OSError):  # it has ended, or a sandbox forbids it
        if os.sched_getscheduler(thread_id) != os.SCHED_OTHER:
            return
        os.sched_setscheduler(thread_id, os.SCHED_BATCH, os.sched_param(0))
        if number := _SCHED_SETATTR.get(platform.machine()):
            nice = os.getpriority(os.PRIO_PROCESS, thread_id)
            fields = _SCHED_ATTR.size, os.SCHED_BATCH, 0, nice, 0, _SLICE_NS, 0, 0
            ctypes.CDLL(None).syscall(number, thread_id, _SCHED_ATTR.pack(*fields), 0)


def all_threads_give_way() -> None:
    for task in Path("/proc/self/task").iterdir():
        give_way(int(task.name))
