"""How much CPU a busy `latency` guest keeps beside a best-effort container hog.

Run as root from the repository: python -m benchmarks.guest_latency
"""

import argparse
import contextlib
import os
import statistics
import tempfile
import time
from pathlib import Path

from tests.lab import workloads
from tests.lab.base import Namespace
from tests.lab.daemon import Daemon
from tests.lab.docker import DockerLab
from tests.lab.libvirt import LibvirtLab

# name: (whether the hog runs, whether EVRM does)
ARMS = {"alone": (False, False), "no manager": (True, False), "evrm": (True, True)}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3, help="measured in each arm")
    parser.add_argument("--settle", type=float, default=3, help="seconds before EVRM is measured")
    parser.add_argument("--pool", help="as for evrm run; by default EVRM's own choice")
    return parser.parse_args()


def main():
    options, cores = parse_arguments(), os.cpu_count()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        namespace = stack.enter_context(Namespace())
        docker = stack.enter_context(DockerLab(namespace, folder / "docker"))
        libvirt = stack.enter_context(LibvirtLab(namespace, folder / "libvirt"))
        labels = workloads.OPT_IN | {"evrm.class": "latency"}
        guest = libvirt.boot("guest", labels=labels, memory_mib=512, vcpus=cores)
        labels = workloads.OPT_IN | {"evrm.class": "best-effort"}
        hog = docker.run("hog", workloads.switchable_hog(2 * cores), labels=labels)

        def measure(hogging, managed):
            """The cores that the guest and the hog get."""
            with contextlib.ExitStack() as arm:
                if hogging:
                    workloads.go(hog)
                    arm.callback(workloads.rest, hog)
                if managed:
                    flags = ["--backend=docker", "--backend=libvirt"]
                    flags += [f"--pool={options.pool}"] if options.pool else []
                    env = docker.env | libvirt.env
                    arm.enter_context(Daemon(folder, *flags, prefix=namespace.prefix, env=env))
                time.sleep(options.settle if managed else 0.5)
                began_s, hog_s = time.monotonic(), docker.cpu_seconds(hog)
                used = guest.cores_used(options.seconds)
                return used, (docker.cpu_seconds(hog) - hog_s) / (time.monotonic() - began_s)

        print("busy vCPUs  arm         guest cores  hog cores  of alone (least to most)")
        for busy in sorted({max(cores // 2, 1), cores}):
            guest.rest()
            guest.burn(busy)
            rounds = [
                {name: measure(*arm) for name, arm in ARMS.items()} for _ in range(options.rounds)
            ]
            for name in ARMS:
                used, hogged = map(statistics.median, zip(*(r[name] for r in rounds), strict=True))
                ratios = sorted(r[name][0] / r["alone"][0] for r in rounds)
                print(
                    f"{busy:<11} {name:<11} {used:<12.2f} {hogged:<10.2f}"
                    f" {statistics.median(ratios):.1%} ({ratios[0]:.1%} to {ratios[-1]:.1%})",
                    flush=True,
                )


if __name__ == "__main__":
    main()
