"""The simulator's request queues and disk, beside real containers.

    python -m benchmarks.queue_check [--rounds 5]

nginx serves under several quotas, and a reader shares the disk with a job under several caps. The
simulator gets what a request cost in each case, and what the reader and the job each did alone. It
has to predict the p99.
"""

import argparse
import json
import math
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from evrm.core.resources import CPU, STANDARD
from evrm_bench import replay, web
from evrm_bench.fio import Fio
from evrm_envs.disk import BYTES_ROW
from evrm_envs.services import Load, one_host
from tests.lab.base import Namespace
from tests.lab.docker import DockerLab

RATE, SECONDS = 120, 5
HEADROOMS = (math.inf, 2, 1.5, 1.25)  # quotas over the use alone
CAPS = (0, 0.005, 0.05, 0.3, math.inf)  # parts of what the job moves alone
READS_S, JOB_BYTES, JOB_IN_FLIGHT = 1000, 128 * 1024, 16


Case = tuple[str, float, float]  # its name, and its real and simulated p99


def simulated_p99_s(
    loads: Sequence[Load],
    disk: Mapping[str, float],
    cpu_cores: float = math.inf,
    job_bytes_s: float = math.inf,
) -> float:
    """The median of runs as short as the real ones, most of which miss a rare long queue."""
    hosts, p99s_s = one_host(loads, 2, **disk), []
    state = hosts.state
    state.share[...], state.ceiling[...] = 0, np.inf
    state.ceiling[0, CPU, 0], state.ceiling[BYTES_ROW][..., 1:] = cpu_cores, job_bytes_s
    for _ in range(21):
        found = []
        for _ in range(SECONDS):
            hosts.run(state.share, state.ceiling, guard=False)
            found += hosts.queues.latencies_s[0].tolist()
        p99s_s.append(np.nanpercentile(found, 99))
    return float(np.median(p99s_s))


def queues(lab: DockerLab, folder: Path, seed: int) -> Iterator[Case]:
    path, script = web.served_file(folder, 48 * 1024), web.server_script(folder, 1)
    volumes = {str(folder): {"bind": str(folder), "mode": "ro"}}
    server = lab.run("nginx", script, host_programs=True, volumes=volumes)
    time.sleep(1)
    due_s = np.cumsum(np.random.default_rng(seed).exponential(1 / RATE, RATE * SECONDS)).tolist()
    order = {"address": lab.address(server), "port": web.PORT, "path": path, "due_s": due_s}
    disk = dict.fromkeys(("most_bytes_s", "most_operations_s"), 1e9) | {"idle_latency_s": 0}
    cores = math.inf
    for headroom in HEADROOMS:
        quota = headroom * cores
        server.update(cpu_quota=round(quota * 1e5) if quota < math.inf else -1)
        before_s = lab.cpu_seconds(server)
        client = lab.namespace.run(
            [sys.executable, "-IS", replay.__file__], input=json.dumps(order)
        )
        latencies_s = np.array(json.loads(client.stdout), float)
        # This machine's speed drifts, so each case gives its own cost of a request.
        cpu_s = (lab.cpu_seconds(server) - before_s) / len(due_s)
        if headroom == math.inf:
            cores, fixed_s = cpu_s * RATE, max(np.median(latencies_s) - cpu_s, 0)
        load = Load(cpu_s * RATE, STANDARD, cpu_s, fixed_s=fixed_s)
        case = f"nginx, quota {headroom:g} times its use" if quota < math.inf else "nginx, no quota"
        yield case, np.percentile(latencies_s, 99), simulated_p99_s([load], disk, quota)
    lab.clear()


def disk(lab: DockerLab, job: Fio) -> Iterator[Case]:
    def start(name: str, arguments: str, seconds: float, **options: object) -> Any:
        command = f"{job.script(seconds)} {arguments} --output-format=json"
        return lab.run(name, command, host_programs=True, volumes=job.binds, **options)

    def result(container: Any) -> Any:
        container.wait()
        text = container.logs(stderr=False).decode()
        container.remove()
        return json.loads(text[text.index("{") :])["jobs"][0]

    small = "--rw=randread --bs=4k"
    most_operations_s = result(start("small", small, 1))["read"]["iops"]
    alone = result(start("job", "", 2))
    job_bytes_s = alone["read"]["bw_bytes"] + alone["write"]["bw_bytes"]
    moving_s = max(JOB_BYTES / job_bytes_s - 1 / most_operations_s, 1e-6)
    model = {"most_operations_s": most_operations_s, "most_bytes_s": JOB_BYTES / moving_s}
    for cap in CAPS:
        if cap:
            caps = job.caps(cap * job_bytes_s) if cap < math.inf else {}
            running = start("job", "", 5, **caps)
        paced = f"{small} --iodepth=1 --rate_iops={READS_S} --rate_process=poisson"
        waits_ns = result(start("reader", paced, 3))["read"]["clat_ns"]
        if cap:
            running.remove(force=True)
        else:
            model["idle_latency_s"] = waits_ns["mean"] / 1e9
        loads = [
            Load(READS_S * 1e-6, request_cpu_s=1e-6, operations=1),
            Load(
                0.01, operations_s=1e6 * bool(cap), request_bytes=JOB_BYTES, in_flight=JOB_IN_FLIGHT
            ),
        ]
        predicted_s = simulated_p99_s(loads, model, job_bytes_s=cap * job_bytes_s)
        case = (
            f"reader, job capped to {cap:.1%}"
            if 0 < cap < 1
            else "reader, " + ("job free" if cap else "alone")
        )
        yield case, waits_ns["percentile"]["99.000000"] / 1e9, predicted_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    found, rounds = defaultdict(list), parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as scratch, Namespace() as namespace:
        (folder := Path(scratch, "files")).mkdir()
        (job := Fio(folder)).prepare()
        with DockerLab(namespace, Path(scratch, "docker")) as lab:
            for seed in range(rounds):
                for case, *p99s_s in (*queues(lab, folder, seed), *disk(lab, job)):
                    found[case].append(p99s_s)
    print("case: real p99, simulated p99, simulated over real (range)")
    for case, pairs in found.items():
        real_ms, simulated_ms = (
            1000 * statistics.median(each) for each in zip(*pairs, strict=True)
        )
        ratios = [simulated_s / real_s for real_s, simulated_s in pairs]
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
        print(f"{case}: {real_ms:.2f} ms, {simulated_ms:.2f} ms, {spread}")


if __name__ == "__main__":
    main()
