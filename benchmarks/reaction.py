"""How well instances are protected. `python -m benchmarks.reaction [CASE...]`, as root.

The variants of each case take turns within one run, and each figure is a median over the rounds.
"""

import argparse
import contextlib
import os
import signal
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from tests.engines.harness import fill, start
from tests.lab.base import Namespace
from tests.lab.docker import DockerLab
from tests.lab.workloads import OPT_IN, filler, go, switchable_hog

VARIANTS = {
    "evrm": "",
    "evrm, lending off": "lend_spare = false\n",
    "evrm, lending off, cgroup writes": 'lend_spare = false\n[docker]\ncpu_writes = "cgroup"\n',
    "evrm, lending off, no guard": "lend_spare = false\n[guard]\nenable = false\n",
}
SETTLE_S = 4
# One process that sleeps until SIGUSR1, then spins for the time in its argument.
BURST = """
import signal, sys, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
while signal.sigwait([signal.SIGUSR1]):
    end = time.monotonic() + float(sys.argv[1])
    while time.monotonic() < end: pass
"""
NGINX = """
daemon off; pid /tmp/pid; error_log stderr; events {}
http {
  access_log off; gzip on; gzip_types *;
  client_body_temp_path /tmp/a; proxy_temp_path /tmp/b; fastcgi_temp_path /tmp/c;
  uwsgi_temp_path /tmp/d; scgi_temp_path /tmp/e;
  server { listen 80; root /tmp; }
}
"""
# An open loop: requests leave on time whatever the answers do, and latency counts from then.
CLIENT = """
import asyncio, sys, time
async def fetch(due, out):
    reader, writer = await asyncio.open_connection(sys.argv[1], 80)
    writer.write(b"GET /page HTTP/1.1\\r\\nHost: x\\r\\nAccept-Encoding: gzip\\r\\n")
    writer.write(b"Connection: close\\r\\n\\r\\n")
    assert (await reader.read()).startswith(b"HTTP/1.1 200")
    out.append(time.monotonic() - due)
    writer.close()
async def main():
    out, tasks = [], []
    for _ in range(1000):
        await asyncio.sleep(0.006)
        tasks.append(asyncio.create_task(fetch(time.monotonic(), out)))
    await asyncio.gather(*tasks)
    print(sorted(out)[990] * 1000)
asyncio.run(main())
"""

Figures = dict[str, float]
Case = Callable[[DockerLab, Path], dict[str, Callable[[], Figures]]]


def of_class(name: str) -> dict[str, str]:
    return OPT_IN | {"evrm.class": name}


@contextlib.contextmanager
def managed(lab: DockerLab, directory: Path, variant: str, pool: str) -> Iterator[None]:
    if variant not in VARIANTS:
        time.sleep(1)
        yield
        return
    config = f"[refinement]\nstartup = 0\n{VARIANTS[variant]}"
    with start(lab, Path(tempfile.mkdtemp(dir=directory)), "--pool", pool, config=config) as daemon:
        time.sleep(SETTLE_S)
        yield
        assert daemon.status()["policy"] == "ddpg" and "the rule decides" not in daemon.log


def burst_trace(lab: DockerLab, waker: object, seconds: float) -> Callable[[float], float]:
    """Set a burst off, and give the CPU time that it had got by each moment."""
    pid, trace = lab.pid(waker), []
    began_s, before_s = time.monotonic(), lab.cpu_seconds(waker)
    os.kill(pid, signal.SIGUSR1)
    while (elapsed_s := time.monotonic() - began_s) < seconds + 0.02:
        trace.append((elapsed_s, lab.cpu_seconds(waker) - before_s))
        time.sleep(0.01)
    return lambda at_s: min(trace, key=lambda point: abs(point[0] - at_s))[1]


def waking(lab: DockerLab, waker_class: str, hog_class: str, hogs: int) -> object:
    for index in range(hogs):
        lab.run(
            f"hog{index}",
            "for i in 1 2; do while :; do :; done & done; wait",
            labels=of_class(hog_class),
        )
    command = ["/usr/bin/python3", "-SI", "-c", BURST, "3"]
    return lab.run("waker", command, labels=of_class(waker_class), host_programs=True)


def latency_burst(lab: DockerLab, directory: Path) -> dict[str, Callable[[], Figures]]:
    waker = waking(lab, "latency", "best-effort", 1)

    def run(variant: str) -> Figures:
        with managed(lab, directory, variant, "cpu=1.6"):
            return {"core-seconds lost": 3 - burst_trace(lab, waker, 3)(3)}

    names = ["no limits", "evrm", "evrm, lending off", "evrm, lending off, no guard"]
    return {name: lambda name=name: run(name) for name in names}


def standard_burst(lab: DockerLab, directory: Path) -> dict[str, Callable[[], Figures]]:
    waker, fair_cores = waking(lab, "standard", "standard", 3), 0.4

    def run(variant: str) -> Figures:
        with managed(lab, directory, variant, "cpu=1.6"):
            used_by = burst_trace(lab, waker, 3)
        # A quota is spent per 100 ms, so rates are taken over two whole periods.
        ends = [step / 100 for step in range(20, 300)]
        rates = {end: (used_by(end) - used_by(end - 0.2)) / 0.2 for end in ends}
        reached = next((end - 0.2 for end in ends if rates[end] >= 0.9 * fair_cores), 3)
        return {
            "ms until 90% of a fair share": reached * 1000,
            "part of a fair share from 0.3 to 3 s": (used_by(3) - used_by(0.3)) / 2.7 / fair_cores,
        }

    names = ["evrm", "evrm, lending off", "evrm, lending off, cgroup writes"]
    return {name: lambda name=name: run(name) for name in names}


def nginx(lab: DockerLab, directory: Path) -> dict[str, Callable[[], Figures]]:
    script = f"echo '{NGINX}' >/tmp/n.conf; seq 15000 >/tmp/page;"
    script += " exec /usr/sbin/nginx -e stderr -c /tmp/n.conf"
    web = lab.run("web", script, labels=of_class("latency"), host_programs=True)
    hogs = [lab.run(f"hog{i}", switchable_hog(1), labels=of_class("best-effort")) for i in range(3)]
    # A real client has a machine of its own, so this one must not queue behind the hogs.
    client = ["chrt", "--fifo", "1", "/usr/bin/python3", "-SI", "-c", CLIENT, lab.address(web)]

    def run(variant: str) -> Figures:
        for hog in hogs:
            hog.update(cpu_shares=2 if variant == "hand-set weights" else 1024)
            hog.kill("SIGUSR2")
            if variant != "alone":
                go(hog)
        with managed(lab, directory, variant, "cpu=2"):
            before = time.monotonic(), sum(map(lab.cpu_seconds, hogs))
            p99_ms = float(lab.namespace.run(client).stdout)
            hog_s = sum(map(lab.cpu_seconds, hogs)) - before[1]
            return {"p99 ms": p99_ms, "hogs' cores": hog_s / (time.monotonic() - before[0])}

    names = ["alone", "no limits", "hand-set weights", "evrm"]
    return {name: lambda name=name: run(name) for name in names}


def memory(lab: DockerLab, directory: Path) -> dict[str, Callable[[], Figures]]:
    def run(variant: str) -> Figures:
        labels = OPT_IN | {"evrm.memory.max": "3GiB"}
        grower = lab.run(
            "grower", filler(2048, 200), labels=labels, host_programs=True, mem_limit="256m"
        )
        with managed(lab, directory, variant, "memory=4GiB"):
            seconds = fill(lab, grower)
            grower.remove(force=True)
        return {"survived": seconds is not None, "seconds": seconds or 0}

    return {name: lambda name=name: run(name) for name in ("evrm", "the owner's limit")}


def main(*all_cases: Case, about: str | None = __doc__) -> None:
    cases = {case.__name__: case for case in all_cases}
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("cases", nargs="*", help=", ".join(cases))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        Namespace() as namespace,
        DockerLab(namespace, Path(folder, "docker")) as lab,
    ):
        for case in options.cases or cases:
            variants = cases[case](lab, Path(folder))
            rounds = [{n: run() for n, run in variants.items()} for _ in range(options.rounds)]
            for name in variants:
                for key in rounds[0][name]:
                    values = [figures[name][key] for figures in rounds]
                    each = " ".join(f"{value:.3g}" for value in values)
                    print(
                        f"{case}, {name}: {key} {statistics.median(values):.3g} ({each})",
                        flush=True,
                    )
            lab.clear()


if __name__ == "__main__":
    main(latency_burst, standard_burst, nginx, memory)
