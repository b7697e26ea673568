"""What watching costs: help, the recorder, a scrape and explain. python -m benchmarks.operating"""

import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from prometheus_client import generate_latest

from evrm.core.resources import GIB
from evrm.telemetry.metrics import Metrics
from evrm.telemetry.recorder import Recorder
from tests.lab.snapshots import NOON, change, snapshot

EVRM = [sys.executable, "-m", "evrm"]
TICKS = 3600


def seconds(*arguments):
    began = time.perf_counter()
    subprocess.run([*EVRM, *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - began


def record_an_hour(state_dir, count):
    """Every tenth instance changes at each tick. Returns the last snapshot."""
    names, random = [f"container-{index}" for index in range(count)], np.random.default_rng(0)
    recorder, spent_s = Recorder(state_dir / "recording", GIB), 0.0
    for time_s in (NOON + tick for tick in range(TICKS)):
        usage = random.random((4, count)) * [[1], [GIB], [1e6], [1e6]]
        last = snapshot(time_s, names, usage, changes=[change(time_s, n) for n in names[::10]])
        began = time.process_time()
        recorder.on_tick(last)
        spent_s += time.process_time() - began
    began = time.process_time()
    recorder.on_tick(snapshot(NOON + TICKS, names))
    while len(list(state_dir.glob("recording/*Z.[cj]*[vl]"))) > 2:
        time.sleep(0.05)
    spent_s += time.process_time() - began
    recorder.close()
    size_mib = sum(path.stat().st_size for path in state_dir.glob("recording/*")) / 2**20
    print(
        f"{count} instances: recorder {spent_s / TICKS * 1e3:.2f} ms a tick, {size_mib:.1f} MiB/h"
    )
    return last


def scrape_ms(last):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    metrics = Metrics(str(port), 1.0, lambda: None)
    metrics.on_tick(last)
    began = time.process_time()
    for _ in range(20):
        generate_latest(metrics.registry)
    spent_s = time.process_time() - began
    metrics.close()
    return spent_s / 20 * 1e3


def main():
    print(f"--help: {statistics.median(seconds('--help') for _ in range(11)):.2f} s")
    for count in (10, 100):
        with tempfile.TemporaryDirectory() as folder:
            print(f"  a scrape: {scrape_ms(record_an_hour(Path(folder), count)):.1f} ms")
            print(f"  explain: {seconds('explain', 'container-0', '--state-dir', folder):.1f} s")
    print(f"most memory: {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024:.0f} MiB")


if __name__ == "__main__":
    main()
