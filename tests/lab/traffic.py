"""iperf3 streams between containers and the lab's gateway, measured by the kernel's TCP."""

import itertools
import re
import subprocess
import time

from tests.lab.base import require_programs, stop, wait_for

_PORTS = itertools.count(5201)


class Traffic:
    """Starts streams, and ends them on leaving. Containers need `host_programs=True`."""

    def __init__(self, lab):
        require_programs("iperf3", "ss")
        self._lab = lab
        self._servers = {}

    def start(self, container, direction, *, server=None, options=()):
        """Start a stream `in` to or `out` of the container, and return its number."""
        port, namespace = next(_PORTS), self._lab.namespace
        self._servers[port] = namespace.popen(
            ["iperf3", "-s", "-1", "-p", port], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        wait_for(lambda: namespace.run(["ss", "-Htln", f"sport = {port}"]).stdout, 30, "iperf3")
        client = ["iperf3", "-c", server or self._lab.gateway, "-p", str(port), "-t", "120"]
        container.exec_run([*client, *options, *["-R"] * (direction == "in")], detach=True)
        wait_for(lambda: self._delivered_bytes().get(port, 0) > 50_000, 30, "the stream to flow")
        return port

    def _delivered_bytes(self):
        totals = {}
        for row in self._lab.namespace.run(["ss", "-HOtin"]).stdout.splitlines():
            port = int(row.split()[3].rpartition(":")[2])
            counts = re.findall(r"bytes_(?:acked|received):(\d+)", row)
            totals[port] = totals.get(port, 0) + sum(map(int, counts))
        return totals

    def mbit(self, streams, seconds=1.0):
        """The payload that each stream delivers over one common window, in Mbit/s."""
        # The clock is read after each listing: on a busy machine `ss` takes long to start.
        before, began = self._delivered_bytes(), time.monotonic()
        time.sleep(seconds)
        after = self._delivered_bytes()
        elapsed = time.monotonic() - began
        return [(after[port] - before[port]) * 8e-6 / elapsed for port in streams]

    def wait_for_mbit(self, streams, accept, seconds=1.0, timeout_s=15):
        """Measure until `accept(*rates)` holds, and return those rates."""
        seen = []

        def accepted():
            seen.append(self.mbit(streams, seconds))
            return accept(*seen[-1])

        wait_for(accepted, timeout_s, lambda: f"the expected rates; saw {seen}")
        return seen[-1]

    def stop(self):
        while self._servers:
            stop(self._servers.popitem()[1])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
