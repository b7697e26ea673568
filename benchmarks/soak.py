"""Does the daemon stay flat? `python -m benchmarks.soak real|sim`, as root for `real`."""

import argparse
import contextlib
import os
import random
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import docker.errors
import requests

from evrm.calculator.policy.catalogue import make_policy
from evrm.config.schema import Config
from evrm.core.resources import MIB
from evrm.core.units import parse_seconds
from evrm.daemon.controller import Controller
from evrm.daemon.journal import Journal
from evrm.daemon.lifecycle import open_observers
from evrm.daemon.writer import Writer
from evrm_envs.backend import sim_backend
from tests.engines.harness import start, traffic_control
from tests.lab.base import Namespace
from tests.lab.docker import DockerLab
from tests.lab.workloads import OPT_IN

REPORTS = 10
CONTAINERS = 12
# Each SIGUSR1 brings a second of spinning and 40 MiB, after which it idles again.
BURSTY = (
    "trap 'timeout 1 sh -c \"head -c 40m /dev/zero | tail; while :; do :; done\" >/dev/null &'"
    " USR1; sleep 86400 & while :; do wait; done"
)


def report(elapsed: str, pid: int, state_dir: Path, ticks: int, instances: int) -> None:
    status = dict(line.split(":") for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    disk_bytes = 0
    for path in state_dir.rglob("*"):
        with contextlib.suppress(OSError):  # the recorder packs and prunes meanwhile
            disk_bytes += path.stat().st_size
    print(
        f"{elapsed:>9}  ticks {ticks:6}  instances so far {instances:4}"
        f"  memory {int(status['VmRSS'].split()[0]) / 1024:5.1f} MiB"
        f"  descriptors {len(list(Path(f'/proc/{pid}/fd').iterdir())):3}"
        f"  threads {int(status['Threads']):2}  disk {disk_bytes / MIB:5.1f} MiB",
        flush=True,
    )


def real(directory: Path, seconds: float) -> None:
    rng, config = random.Random(0), '[recording]\nmax_size = "16MiB"\n'
    with Namespace() as namespace, DockerLab(namespace, directory / "docker") as lab:
        made = 0

        def new() -> docker.models.containers.Container:
            nonlocal made
            made += 1
            return lab.run(f"c{made}", BURSTY, labels=OPT_IN, nano_cpus=10**8, mem_limit="48m")

        containers = [new() for _ in range(CONTAINERS)]
        with start(lab, directory, "--pool", "cpu=0.4,net=100Mbit", config=config) as daemon:
            began_s, reports = time.monotonic(), 0
            while reports < REPORTS:
                slot, action = rng.randrange(CONTAINERS), rng.random()
                with contextlib.suppress(docker.errors.APIError, requests.Timeout):
                    if action < 0.25:
                        containers[slot].remove(force=True)
                        containers[slot] = new()
                    elif action < 0.35:
                        containers[slot].restart(timeout=0)
                    elif action < 0.45:
                        containers[slot].pause()
                        time.sleep(1)
                        containers[slot].unpause()
                    else:
                        containers[slot].kill("SIGUSR1")
                time.sleep(2)
                if (elapsed_s := time.monotonic() - began_s) >= seconds * (reports + 1) / REPORTS:
                    reports += 1
                    ticks, pid = daemon.status()["ticks"], daemon.process.pid
                    report(f"{elapsed_s / 60:.0f} min", pid, daemon.state_dir, ticks, made)
            print("exit status", daemon.stop())
            print(*(line for line in daemon.log.splitlines() if " warning " in line), sep="\n")
        stored = (lab.client.api.inspect_container(c.id)["HostConfig"] for c in containers)
        restored = sum((s["NanoCpus"], s["Memory"]) == (10**8, 48 * MIB) for s in stored)
        shaped = "clsact" in str(traffic_control(lab))
        print(f"{restored} of {CONTAINERS} restored; shaping {'left behind' if shaped else 'gone'}")


def sim(directory: Path, seconds: float, interval_s: float) -> None:
    now_s, began_unix_s, seen = 0.0, time.time(), set()
    config = Config.model_validate({"interval": interval_s, "recording": {"max_size": "16MiB"}})
    backend = sim_backend(clock=lambda: now_s, churn=0.5)
    observers = open_observers(config, directory)
    with contextlib.closing(Journal(directory)) as journal:
        writer = Writer(inline=True)
        controller = Controller(
            config, make_policy(), [backend], journal, writer, clock=lambda: now_s
        )
        ticks = int(seconds / interval_s)
        for tick in range(1, ticks + 1):
            now_s = tick * interval_s
            snapshot = replace(controller.tick(), time_unix_s=began_unix_s + now_s)
            seen.update(row.id for row in snapshot.rows)
            for observer in observers:
                observer.on_tick(snapshot)
            if tick % (ticks // REPORTS) == 0:
                report(f"{now_s / 86400:.1f} days", os.getpid(), directory, tick, len(seen))
    for observer in observers:
        observer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["real", "sim"])
    parser.add_argument("--duration", type=parse_seconds, help="30m for real, 7d for sim")
    parser.add_argument("--interval", type=parse_seconds, default=1.0, help="of a simulated tick")
    options = parser.parse_args()
    # The simulated week flushes its journal millions of times, so it keeps its state in memory.
    with tempfile.TemporaryDirectory(dir="/dev/shm" if options.kind == "sim" else None) as folder:
        if options.kind == "real":
            real(Path(folder), options.duration or 30 * 60)
        else:
            sim(Path(folder), options.duration or 7 * 86400, options.interval)
