"""How our threads are scheduled, as the kernel shows it."""

import os
import platform
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from evrm.platform import scheduling


def after_giving_way(prepare, read):
    with ThreadPoolExecutor(1) as thread:
        return [thread.submit(call).result() for call in (prepare, scheduling.give_way, read)][-1]


def test_a_thread_that_gives_way_keeps_its_nice_value():
    nice = min(os.nice(0) + 3, 19)
    seen = after_giving_way(lambda: os.nice(3), lambda: (os.sched_getscheduler(0), os.nice(0)))
    assert seen == (os.SCHED_BATCH, nice)


def test_a_policy_that_the_operator_chose_is_left():
    def choose():
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))

    assert after_giving_way(choose, lambda: os.sched_getscheduler(0)) == os.SCHED_IDLE


def test_its_slice_is_long():
    shown = Path("/proc/thread-self/sched")
    if tuple(map(int, re.findall(r"\d+", platform.release())[:2])) < (6, 12) or not shown.exists():
        pytest.skip("this kernel has no slices to choose, or does not show them")
    assert re.search(r"se\.slice +: +30000000\n", after_giving_way(int, shown.read_text))
