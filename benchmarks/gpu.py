"""Sharing one GPU among PyTorch programs, under the cgroup backend. Run it as root.

python -m benchmarks.gpu [--graphs] [--stand-in] [--rounds 5] [--seconds 5] SCENARIO...

With --stand-in it needs no GPU, and shows only that the rules of the gate and the daemon work.
"""

import argparse
import contextlib
import itertools
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from evrm.core.resources import MIB
from evrm.platform.gpu import nvml
from tests.lab.base import remove_cgroup, run, wait_for
from tests.lab.daemon import EVRM
from tests.lab.gpu import CONTEXT_MIB, GpuHost, build

SERVICE, BATCH = 'class = "latency"', 'class = "best-effort"'


class Program:
    def __init__(self, bench, name=None, env=None):
        """With a `name` it is in that cgroup, and has the gate."""
        command = [sys.executable, "-m", "benchmarks.gpu_tenant", *bench.words]
        if name:
            enter = f'echo $$ >> {bench.host.root / name}/cgroup.procs; exec "$@"'
            command = ["sh", "-c", enter, "sh", *EVRM, "gpu", "exec", "--", *command]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        self.process = subprocess.Popen(
            command, env=os.environ | bench.host.env | (env or {}), **pipes
        )
        bench.host.enter_context(self.process)
        bench.host.callback(self.process.kill)

    def send(self, *words):
        print(*words, file=self.process.stdin)
        return self

    def answer(self):
        return json.loads(self.process.stdout.readline())

    def rate(self, seconds):
        return self.send("train", seconds).answer()["steps_a_second"]


class Bench:
    def __init__(self, host, options):
        self.host, self.rounds, self.seconds = host, range(options.rounds), options.seconds
        self.words = ["graphs"] * options.graphs + ["stand-in"] * options.stand_in
        self.stand_in, self.figures = options.stand_in, defaultdict(list)

    def programs(self, *names, env=None):
        started = [Program(self, name, env) for name in names]
        for program in started:
            program.answer()
        return started

    def under_mps(self):
        folder = self.host.folder
        env = {"CUDA_MPS_PIPE_DIRECTORY": str(folder), "CUDA_MPS_LOG_DIRECTORY": str(folder)}
        control = ["nvidia-cuda-mps-control"]
        subprocess.run([*control, "-d"], env=os.environ | env, check=True)
        self.host.callback(run, control, input="quit\n", env=os.environ | env)
        return self.programs(None, None, env=env)

    def protect(self):
        self.host.start({"web": SERVICE, "train": BATCH})
        pairs = {"time slices": self.programs(None, None), "evrm": self.programs("web", "train")}
        if shutil.which("nvidia-cuda-mps-control") and not self.stand_in:
            pairs["mps"] = self.under_mps()
        for _ in self.rounds:
            alone_s, rates = (
                pairs["time slices"][0].send("serve", self.seconds).answer()["p99_s"],
                {},
            )
            for name, (web, train) in pairs.items():
                train.send("train", 100 * self.seconds)
                p99_s = web.send("serve", self.seconds).answer()["p99_s"]
                rates[name] = train.send().answer()["steps_a_second"]
                self.figures[f"{name}: p99 over alone"].append(p99_s / alone_s)
                ratio = rates[name] / rates["time slices"]
                self.figures[f"{name}: training over time slices"].append(ratio)

    def lone(self):
        self.host.start({"job": ""})
        free, job = self.programs(None, "job")
        for _ in self.rounds:
            ratio = job.rate(self.seconds) / free.rate(self.seconds)
            self.figures["speed over no EVRM"].append(ratio)

    def bounds(self):
        self.host.start({"job": ""})
        free, job = self.programs(None, "job")
        for _ in self.rounds:
            full = free.rate(self.seconds)
            for percent in (25, 50, 75):
                self.host.reload({"job": f'gpu = {{ max = "{percent}%" }}'})
                job.rate(1)
                self.figures[f"speed at a max of {percent}%"].append(job.rate(self.seconds) / full)
            job.send("train", 100)
            self.host.reload({"job": 'gpu = { max = "25%" }'})
            changed_s = time.monotonic()
            time.sleep(3)
            lag_s = _last_step_s(job, 0, 2 / full) - changed_s
            self.figures["seconds until a lower max holds"].append(max(lag_s, 0))

    def five(self):
        self.host.start(dict.fromkeys("abcde", ""))
        jobs = self.programs(*"abcde")
        for _ in self.rounds:
            for job in jobs:
                job.send("train", 2 * self.seconds)
            rates = [job.answer()["steps_a_second"] for job in jobs]
            worst = max(abs(5 * rate / sum(rates) - 1) for rate in rates)
            self.figures["worst distance from a fifth"].append(worst)

    def _jobs(self):
        """Starts the daemon, with a pool of which each job needs 0.65. Gives the jobs' MiB."""
        (probe,) = self.programs(None)
        own_mib = CONTEXT_MIB if self.stand_in else _held_mib(probe.process.pid)
        probe.process.kill()
        mib = 2048 if self.stand_in else 8192
        park = "\ngpu_memory = { park = true }"
        pool = f'gpu_memory = "{(mib + own_mib) / 0.65:.0f}MiB"'
        self.host.start({"high": SERVICE + park, "low": BATCH + park}, pool=pool)
        return mib

    def _crowd(self, mib, steps):
        low, high = self.programs("low", "high")
        began_s = time.monotonic()
        low.send("job", mib, steps)
        time.sleep(1)
        return began_s, low, high.send("job", mib, steps)

    def park(self):
        mib, steps = self._jobs(), 60 * self.seconds
        for _ in self.rounds:
            (alone,), began_s = self.programs(None), time.monotonic()
            alone_s = alone.send("job", mib, steps).answer()["end_s"] - began_s
            alone.process.wait()
            began_s, *jobs = self._crowd(mib, steps)
            low, high = (job.answer() for job in jobs)
            self.figures["both intact"].append(low["intact"] and high["intact"])
            self.figures["the higher class first"].append(high["end_s"] < low["end_s"])
            both_s = max(low["end_s"], high["end_s"]) - began_s
            self.figures["time over the sum alone"].append(both_s / (2 * alone_s))

    def kill(self):
        daemon = self.host.start({"job": 'gpu = { max = "25%" }'})
        free, job = self.programs(None, "job")
        for _ in self.rounds:
            full = free.rate(1)
            job.send("train", 100)
            time.sleep(2)
            killed_s = time.monotonic()
            daemon.kill()
            time.sleep(3)
            lag_s = _last_step_s(job, 2 / full, math.inf) - killed_s
            self.figures["seconds until the gate is open"].append(max(lag_s, 0))
            daemon.start()

    def restore(self):
        mib = self._jobs()
        for _ in self.rounds:
            _, *jobs = self._crowd(mib, 60 * self.seconds)
            wait_for(
                lambda: "parked" in str(self.host.daemon.instance("low")["notes"]), 60, "a park"
            )
            self.host.daemon.kill()
            restored = self.host.daemon.cli("restore").returncode == 0
            self.figures["woken intact"].append(
                restored and all(j.answer()["intact"] for j in jobs)
            )
            self.host.daemon.start()


def _last_step_s(job, shortest_s, longest_s):
    """Stops the job. Gives when its last step of such a length ended."""
    ends_s = job.send().answer()["ends_s"]
    return max(
        (b for a, b in itertools.pairwise(ends_s) if shortest_s < b - a < longest_s), default=0
    )


def _held_mib(pid):
    return sum(nvml.read(card).held_bytes.get(pid, 0) for card in nvml.find().cards) / MIB


@contextlib.contextmanager
def _host(folder, stand_in):
    built = build(folder / "built") if stand_in else None
    with GpuHost(folder, built, built) as host:
        host.interval = "1s"
        if not stand_in:
            host.env = {"EVRM_GPU_DIR": host.env["EVRM_GPU_DIR"]}
            host.root = Path("/sys/fs/cgroup", f"evrm-gpu-{os.getpid()}")
            host.root.mkdir()
            host.callback(remove_cgroup, host.root.name)
            (host.root / "cgroup.subtree_control").write_text("+cpu +memory")
            host.make_cgroup = Path.mkdir
        yield host


def main():
    scenarios = ("protect", "lone", "bounds", "five", "park", "kill", "restore")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="+", choices=scenarios)
    parser.add_argument("--graphs", action="store_true")
    parser.add_argument("--stand-in", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=5)
    options = parser.parse_args()
    for scenario in options.scenarios:
        with tempfile.TemporaryDirectory() as folder, _host(Path(folder), options.stand_in) as host:
            getattr(bench := Bench(host, options), scenario)()
        for name, values in bench.figures.items():
            spread = f"{statistics.median(values):.2f} ({min(values):.2f}-{max(values):.2f})"
            print(f"{scenario}, {name}: {spread}", flush=True)


if __name__ == "__main__":
    main()
