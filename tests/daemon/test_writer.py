import threading
import time

from evrm.core.faults import Backoff
from evrm.daemon.writer import Job, Kind, Writer
from tests.lab.base import wait_for


def test_growth_follows_the_shrink_that_pays_for_it():
    writer, order = Writer(), []
    shrink = Job("b", Kind.SHRINK, lambda: (time.sleep(0.02), order.append("shrink")))
    grow = Job("a", Kind.GROWTH, lambda: order.append("grow"), since_s=time.monotonic() + 60)
    writer.submit([grow, shrink])
    wait_for(lambda: len(order) == 2, 10, "both jobs")
    assert order == ["shrink", "grow"]
    writer.close(1)


def test_stuck_instances_hold_up_nobody_else_and_only_the_latest_job_waits():
    writer, release, done = Writer(), threading.Event(), []
    writer.submit(Job(key, Kind.SHRINK, release.wait) for key in range(6))
    for number in range(3):
        writer.submit([Job(0, Kind.SHRINK, lambda number=number: done.append(number))])
    writer.submit([Job("healthy", Kind.GROWTH, lambda: done.append("healthy"))])
    wait_for(lambda: writer.submit() or done, 10, "the healthy instance's job")
    release.set()
    wait_for(lambda: not any(map(writer.busy, range(6))), 10, "the rest")
    assert done == ["healthy", 2]
    writer.close(1)


def test_retries_slow_down_to_one_a_minute():
    backoff, tries = Backoff(), []
    for now_s in range(600):
        if backoff.ready(now_s):
            tries.append(now_s)
            backoff.failed("no", now_s)
    assert len(tries) < 20
    assert tries[-1] - tries[-2] == 60
