"""How fast a guest that EVRM has shrunk to its reserve can take memory without an OOM.

Run as root from the repository: python -m benchmarks.guest_growth
"""

import argparse
import contextlib
import random
import tempfile
import time
from pathlib import Path

from evrm.core.resources import MIB
from tests.lab import workloads
from tests.lab.base import Namespace, wait_for
from tests.lab.daemon import Daemon
from tests.lab.libvirt import LibvirtLab

FILL_MIB = 600


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rates", type=int, nargs="+", default=[50, 100, 200], help="in MiB/s")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--reserve", type=int, default=192, help="in MiB")
    return parser.parse_args()


def fill_seconds(guest, daemon, rate_mib_s, reserve_mib):
    """How long the fill took, or None if the guest ran out of memory."""

    def at_its_floor():
        usage = daemon.instance(guest.name)["memory"]["usage"]
        return usage and guest.balloon_bytes() < usage + (reserve_mib + 25) * MIB

    guest.rest()
    time.sleep(2)  # until the last fill has left the figures
    wait_for(at_its_floor, 120, "the guest to be shrunk", 0.2)
    time.sleep(random.random())  # at any point between two of the guest's reports
    guest.fill(FILL_MIB, rate_mib_s)
    with contextlib.suppress(AssertionError, OSError):  # its kernel panics with nothing to kill
        wait_for(lambda: guest.oom_kills() or guest.fill_seconds(), 120, "the fill", 0.5)
        return None if guest.oom_kills() else guest.fill_seconds()
    return None


def main():
    options = parse_arguments()
    # Quick shrinking only shortens the wait between two fills.
    config = f'[refinement]\nreserve = "{options.reserve}MiB"\nmemory_shrink_step = 0.5\n'
    config += "lend_spare = false\n"  # the guest has only its reserve, as in a short pool
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        namespace = stack.enter_context(Namespace())
        lab = stack.enter_context(LibvirtLab(namespace, folder / "libvirt"))
        daemon = stack.enter_context(
            Daemon(folder, "--backend=libvirt", prefix=namespace.prefix, env=lab.env, config=config)
        )
        taken = {rate: [] for rate in options.rates}
        for rate in options.rates * options.rounds:
            guest = lab.guests[0] if lab.guests else lab.boot("guest", labels=workloads.OPT_IN)
            taken[rate].append(fill_seconds(guest, daemon, rate, options.reserve))
            if taken[rate][-1] is None:
                guest.remove()
        for rate, seconds in taken.items():
            reached = [round(FILL_MIB / each) for each in seconds if each]
            print(f"{rate} MiB/s: no OOM in {len(reached)} of {len(seconds)}; reached {reached}")


if __name__ == "__main__":
    main()
