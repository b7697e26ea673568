"""The part of benchmarks/modern_host.py that runs inside the guest. Arguments: SECONDS SEED."""

import itertools
import json
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.lab.modern_inside import ENGINES, NO_SWAP, RESTART, Service, engine
from tests.lab.modern_settings import differences, settings
from tests.lab.workloads import OPT_IN, go, rest

CONFIG = "pool.cpu = 0.5\n"
CONTAINERS = {
    "bounded": {"labels": OPT_IN | {"evrm.cpu.max": "0.337"}, "nano_cpus": 200_000_000, **NO_SWAP},
    "eighth": {"labels": OPT_IN, "nano_cpus": 125_000_000, "restart_policy": RESTART, **NO_SWAP},
    "latency": {"labels": OPT_IN | {"evrm.class": "latency"}, "cpu_shares": 512},
    "unmanaged": {"nano_cpus": 300_000_000, "mem_limit": "64m"},
}


def _false(reports):
    """The pool really is too small, so a warning that says so is true."""
    return [report for report in reports if "cpu stays short" not in str(report)]


def churn(lab, service, containers, seconds, rng):
    """Switch the managed containers' load on and off, looking at the kernel in between."""
    *managed, _ = containers
    faults, broken, busy, quotas = Counter(), Counter(), set(), []
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        chosen = rng.choice(managed)
        (rest if chosen in busy else go)(chosen)
        busy ^= {chosen}
        time.sleep(rng.uniform(1, 6))
        faults.update(_false(service.faults()))
        limits = [lab.limits(container) for container in managed]
        quotas.append([each.cores for each in limits])
        for container, each in zip(managed, limits, strict=True):
            if each.memory_bytes and each.swap_bytes != 0:
                broken[f"{container.name} may swap"] += 1
            if not lab.reservation_bytes(container):
                broken[f"{container.name} has no reservation"] += 1
    for container in busy:
        rest(container)
    moves = sum(earlier != later for earlier, later in itertools.pairwise(quotas))
    assert moves, f"no quota moved on {lab.name}, so the run shows nothing"
    return {
        "looks": len(quotas),
        "quotas_moved": moves,
        "faults": faults,
        "broken_promises": broken,
    }


def measure(lab, service, seconds, seed):
    containers, rng, result = lab.run_hogs(**CONTAINERS), random.Random(seed), {}
    before = settings(lab, containers)
    for end in (service.stop, service.kill):
        earlier_alarms = len(service.alarms())
        with service:
            service.wait_ticks(10)
            half = churn(lab, service, containers, seconds / 2, rng)
            end()
        half["alarms"] = _false(service.alarms()[earlier_alarms:])
        half["changed_settings"] = differences(before, settings(lab, containers))
        result[end.__name__] = half | {"settings_compared": len(before)}
    return result


if __name__ == "__main__":
    seconds, seed = map(int, sys.argv[1:])
    # Making a service reloads systemd, so all are made before any container starts.
    services = {name: Service(engine(name), CONFIG) for name in ENGINES}
    with ThreadPoolExecutor(len(services)) as pool:
        runs = {n: pool.submit(measure, engine(n), s, seconds, seed) for n, s in services.items()}
    print(json.dumps({name: run.result() for name, run in runs.items()}, default=sorted))
