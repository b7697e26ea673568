"""Sharing one GPU among PyTorch programs, under the cgroup backend. Run it as root.

python -m benchmarks.gpu [--program NAME] [--form eager|graph] [--rounds 5] SCENARIO...

The program `stand-in` needs no GPU, and only tries out the benchmark itself.
"""

import argparse
import itertools
import math
import shutil
import statistics
import time
from collections import defaultdict

from benchmarks.gpu_host import MPS, Program, open_host, ready, start_mps
from benchmarks.gpu_tenant import PROGRAMS, REQUESTS_A_SECOND, STAND_IN_JOB_MIB
from evrm.core.resources import MIB
from tests.lab.base import wait_for
from tests.lab.gpu import CONTEXT_MIB

SERVICE, BATCH = 'class = "latency"', 'class = "best-effort"'
FORMS = ("eager", "graph")
_WARM_UP_S = 0.25
_PARK = "\ngpu_memory = { park = true }"
_JOBS = {"high": SERVICE + _PARK, "low": BATCH + _PARK}
_ALLOCATORS = {
    "plain": "",
    "mapped": "expandable_segments:True",
    "asynchronous": "backend:cudaMallocAsync",
}


class Bench:
    """Each scenario is a method that yields figures, as pairs of a name and a value."""

    def __init__(self, host, options):
        self.host, self.seconds, self.job_steps = host, options.seconds, options.job_steps
        self.forms = [options.form] if options.form else FORMS
        self.rounds = [form for form in self.forms for _ in range(options.rounds)]

    def _trainers(self, *names):
        trainers = ready(*(Program(self.host, name) for name in names))
        for form in self.forms:
            for trainer in trainers:
                trainer.send("train", form, 0.5)
            ready(*trainers)
        return trainers

    def protect(self):
        self.host.start({"web": SERVICE, "train": BATCH})
        arms = {"time slices": (None, None, None), "evrm": ("web", "train", None)}
        if shutil.which(MPS) and not self.host.stand_in:
            arms["mps"] = (None, None, start_mps(self.host))
        pairs = {
            arm: (Program(self.host, web, env), Program(self.host, train, env))
            for arm, (web, train, env) in arms.items()
        }
        ready(*itertools.chain(*pairs.values()))
        for form in self.forms:
            for web, train in pairs.values():
                web.send("serve", form, 0.1)
                train.send("train", form, 0.1)
            ready(*itertools.chain(*pairs.values()))
        for form in self.rounds:
            alone, rates = self._serve(pairs["time slices"][0], form), {}
            yield f"{form}, alone: p99 in ms", 1000 * alone[99]
            for arm, (web, train) in pairs.items():
                train.send("train", form, 1000)
                seen = self._serve(web, form)
                rates[arm] = train.stop()["steps_a_second"]
                yield f"{form}, {arm}: p99 over alone", seen[99] / alone[99]
                yield f"{form}, {arm}: median over alone", seen[50] / alone[50]
                yield f"{form}, {arm}: training over time slices", rates[arm] / rates["time slices"]
            yield f"{form}, time slices: steps a second", rates["time slices"]

    def _serve(self, web, form):
        """Latencies by percentile."""
        latencies_s = web.send("serve", form, _WARM_UP_S + self.seconds).answer()["latencies_s"]
        del latencies_s[: round(_WARM_UP_S * REQUESTS_A_SECOND)]
        return dict(enumerate(statistics.quantiles(latencies_s, n=100, method="inclusive"), 1))

    def lone(self):
        self.host.start({"job": ""})
        free, job = self._trainers(None, "job")
        for form in self.rounds:
            a, b, c, d = (each.rate(form, self.seconds / 4) for each in (free, job, job, free))
            yield f"{form}: speed over no EVRM", (b + c) / (a + d)

    def bounds(self):
        self.host.start({"job": ""})
        free, job = self._trainers(None, "job")
        for form in self.rounds:
            full = free.rate(form, self.seconds / 3)
            job.send("train", form, 1000)
            spans = {}
            for percent in (50, 75, 25):
                spans[percent] = time.monotonic()
                self.host.reload({"job": f'gpu = {{ max = "{percent}%" }}'})
                time.sleep(1 + self.seconds / 3)
            ends_s = job.stop()["ends_s"]
            for percent, changed_s in spans.items():
                rate = _rate_in(ends_s, changed_s + 1, self.seconds / 3)
                yield f"{form}: speed at a max of {percent}%", rate / full
            lag_s = _last_end_s(ends_s, 0, 2 / full) - spans[25]
            yield f"{form}: seconds until a lower max holds", max(lag_s, 0)

    def five(self):
        self.host.start(dict.fromkeys("abcde", ""))
        jobs = self._trainers(*"abcde")
        for form in self.rounds:
            rates = self._rates(jobs, form)
            worst = max(abs(5 * rate / sum(rates) - 1) for rate in rates)
            yield f"{form}: worst distance from a fifth", worst

    def crowd(self):
        self.host.start({"one": "", "three": ""})
        jobs = self._trainers("one", *["three"] * 3)
        for form in self.rounds:
            rates = self._rates(jobs, form)
            yield f"{form}: one process's part beside a tenant with three", rates[0] / sum(rates)

    def _rates(self, jobs, form):
        for job in jobs:
            job.send("train", form, self.seconds * 0.75)
        return [job.answer()["steps_a_second"] for job in jobs]

    def memory(self):
        self.host.start(dict.fromkeys(_ALLOCATORS, 'gpu_memory = { max = "2GiB" }'))
        programs = {
            name: Program(self.host, name, {"PYTORCH_CUDA_ALLOC_CONF": setting})
            for name, setting in _ALLOCATORS.items()
        }
        for program in ready(*programs.values()):
            program.send("fill", 4096)
        for name, program in programs.items():
            yield from ((f"{name}, under 2048 MiB: {k}", v) for k, v in program.answer().items())

    def results(self):
        self.host.start({"job": 'gpu = { max = "50%" }'})
        for form in self.forms:
            jobs = ready(Program(self.host), Program(self.host, "job"))
            ready(*(job.send("job", form, 50) for job in jobs))
            free, held = (job.answer()["result"] for job in jobs)
            yield f"{form}: the same weights under a max", free == held

    def _job_rounds(self):
        """Each round's programs, started beforehand so that their imports disturb no timing."""
        self.host.start(_JOBS)
        rounds = [[Program(self.host, name) for name in (None, "low", "high")] for _ in self.rounds]
        ready(*itertools.chain(*rounds))
        return zip(self.rounds, rounds, strict=True)

    def _run_alone(self, job, form):
        """Then sets a pool of which the job needs 0.65."""
        began_s, peak_bytes = time.monotonic(), 0
        job.send("job", form, self.job_steps)
        for _ in range(2):
            peak_bytes = max(peak_bytes, job.peak_bytes())
            answer = job.answer()
        job.process.wait()
        peak_mib = STAND_IN_JOB_MIB + CONTEXT_MIB if self.host.stand_in else peak_bytes / MIB
        pool_mib = round(peak_mib / 0.65)
        self.host.reload(_JOBS, pool=f'gpu_memory = "{pool_mib}MiB"')
        status = self.host.daemon.status
        wait_for(lambda: status()["pool"]["gpu_memory:0"] == pool_mib * MIB, 5, "the new pool")
        time.sleep(0.3)  # for the gates to hear of it
        return answer["result"], answer["end_s"] - began_s, peak_mib

    def _crowd(self, low, high, form):
        low.send("job", form, self.job_steps).answer()
        high.send("job", form, self.job_steps)

    def park(self):
        for form, (alone, low, high) in self._job_rounds():
            result, alone_s, peak_mib = self._run_alone(alone, form)
            began_s, parks = time.monotonic(), self.host.daemon.log.count(" parked ")
            self._crowd(low, high, form)
            _, first, last = high.answer(), high.answer(), low.answer()
            both_s = max(first["end_s"], last["end_s"]) - began_s
            yield f"{form}: MiB a job", peak_mib
            yield f"{form}: seconds alone", alone_s
            yield f"{form}: parks", self.host.daemon.log.count(" parked ") - parks
            yield f"{form}: same results", first["result"] == last["result"] == result
            yield f"{form}: the higher class first", first["end_s"] < last["end_s"]
            yield f"{form}: time over the sum alone", both_s / (2 * alone_s)
            low.process.wait()

    def kill(self):
        daemon = self.host.start({"job": 'gpu = { max = "25%" }'})
        free, job = self._trainers(None, "job")
        for form in self.rounds:
            full = free.rate(form, 0.5)
            job.send("train", form, 1000)
            time.sleep(1.5)
            killed_s = time.monotonic()
            daemon.kill()
            time.sleep(1)
            ends_s = job.stop()["ends_s"]
            yield f"{form}: speed before", _rate_in(ends_s, killed_s - 0.7, 0.7) / full
            yield f"{form}: speed after", _rate_in(ends_s, killed_s + 0.3, 0.7) / full
            lag_s = _last_end_s(ends_s, 2 / full, math.inf) - killed_s
            yield f"{form}: seconds until the gate is open", max(lag_s, 0)
            daemon.start()

    def restore(self):
        for form, (alone, low, high) in self._job_rounds():
            daemon, (result, _, _) = self.host.daemon, self._run_alone(alone, form)
            self._crowd(low, high, form)
            wait_for(self._is_parked, 60, "a park")
            daemon.kill()
            restored = daemon.cli("restore").returncode == 0
            _, first, last = high.answer(), high.answer(), low.answer()
            same = first["result"] == last["result"] == result
            yield f"{form}: woken, with the same results", restored and same
            daemon.start()

    def _is_parked(self):
        return "parked:" in str(self.host.daemon.instance("low")["notes"])


def _rate_in(ends_s, start_s, length_s):
    inside = [end_s for end_s in ends_s if start_s <= end_s <= start_s + length_s]
    return (len(inside) - 1) / (inside[-1] - inside[0])


def _last_end_s(ends_s, shortest_s, longest_s):
    """When the last step of such a length ended."""
    steps = itertools.pairwise(ends_s)
    return max((b for a, b in steps if shortest_s < b - a < longest_s), default=0)


def main():
    scenarios = [name for name in vars(Bench) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="+", choices=scenarios)
    parser.add_argument("--form", choices=FORMS, help="Both, unless one is named.")
    parser.add_argument("--program", choices=PROGRAMS, default="transformer")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--job-steps", type=int, default=220)
    options = parser.parse_args()
    for scenario in options.scenarios:
        figures = defaultdict(list)
        try:
            with open_host(options.program) as host:
                for name, value in getattr(Bench(host, options), scenario)():
                    figures[name].append(value)
        finally:  # a failure keeps the rounds before it
            for name, values in figures.items():
                spread = f"{statistics.median(values):.3f} ({min(values):.3f}-{max(values):.3f})"
                print(f"{scenario}, {name}: {spread} in {len(values)}", flush=True)


if __name__ == "__main__":
    main()
