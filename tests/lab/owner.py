"""An owner who aims updates at EVRM's own writes."""

import contextlib
import threading
import time
from collections import Counter

import docker

from evrm.config.docker import DockerConfig
from evrm.core.contracts import Instance, Target
from evrm.core.errors import EngineError
from evrm.core.resources import CPU, MEMORY, MIB
from evrm.daemon.journal import Journal
from evrm.daemon.ledger import Ledger
from evrm.executor.docker.executor import DockerExecutor

LOST = "may have been overwritten"


class AimingJournal(Journal):
    """An entry comes just before each write, so the owner can be set off from here."""

    owner, lead_s = None, 0

    def put(self, entry):
        super().put(entry)
        if owner := self.owner:
            self.owner = None
            owner.start()
            time.sleep(self.lead_s)


class Race:
    """One container, EVRM's ledger and executor on it, and its owner."""

    def __init__(self, lab, url, folder):
        self.lab, self.url, self.journal = lab, url, AimingJournal(folder)
        self.api = docker.APIClient(url, version="auto")
        self.api.headers["Connection"] = "close"  # Podman drops a connection that has been idle
        self.podman = "podman" in url
        cpu = (
            {"cpu_quota": 20_000, "cpu_period": 100_000}
            if self.podman
            else {"nano_cpus": 2 * 10**8}
        )
        self.container = lab.run("raced", mem_limit="64m", **cpu)

    def cpu(self, percent):
        return {"CpuQuota": percent * 1000} if self.podman else {"NanoCpus": percent * 10**7}

    def update(self, body):
        url = self.api._url("/containers/{0}/update", self.container.id)
        self.api._post_json(url, data=body).raise_for_status()

    @contextlib.contextmanager
    def ledger(self):
        with contextlib.closing(DockerExecutor(DockerConfig(url=self.url))) as executor:
            yield Ledger("docker", executor, self.journal, self.container.id, "raced")

    def raise_to(self, ledger, ceilings):
        target = Target(dict.fromkeys(ceilings, 0.0), ceilings)
        ledger.apply(Instance(self.container.id, "raced"), target, ledger.refresh())

    def run(self, ours, owners, offset_s):
        """One of our writes with the owner's beside it, and then a restore."""
        self.update(self.cpu(20) | {"Memory": 64 * MIB, "MemorySwap": 128 * MIB})
        self.journal.lead_s = 0.01 + max(-offset_s, 0)
        answered = []
        owner = threading.Timer(
            self.journal.lead_s + offset_s, lambda: answered.append(self.update(owners))
        )
        self.journal.owner = owner
        with self.ledger() as ledger:
            with contextlib.suppress(EngineError):  # the read-back may meet the owner's values
                self.raise_to(ledger, ours)
            owner.join()
        assert answered, "the owner's own call failed"
        with self.ledger() as ledger:
            assert ledger.restore() == []

    def count(self, updates, first_ms, last_ms, caplog):
        """Spread updates of memory, CPU and both around our writes, and print how they fared."""
        counts, remarks = Counter(stood=0, reported=0, lost=0), Counter()
        for i in range(updates):
            memory = {"Memory": (200 + i) * MIB, "MemorySwap": (300 + 2 * i) * MIB}
            owners = (memory, self.cpu(60 + i), memory | self.cpu(60 + i))[i % 3]
            ours = ({MEMORY: 96 * MIB}, {CPU: 0.4}, {MEMORY: 96 * MIB, CPU: 0.4})[i // 3 % 3]
            caplog.clear()
            self.run(ours, owners, (first_ms + (last_ms - first_ms) * i / (updates - 1)) / 1000)
            stood, reported = self.holds(owners), LOST in caplog.text
            counts["stood" if stood else "reported" if reported else "lost"] += 1
            remarks["put back"] += "putting back" in caplog.text
            remarks["stood, yet reported"] += stood and reported
        print(f"\n{first_ms} to {last_ms} ms from our write: {dict(counts)}; {dict(remarks)}")
        return counts

    def holds(self, body):
        """Whether the engine and the kernel both have these values."""
        stored = self.api.inspect_container(self.container.id)["HostConfig"]
        limits = self.lab.limits(self.container)
        in_force = self.cpu(round(limits.cores * 100)) | {"Memory": limits.memory_bytes}
        if limits.swap_bytes is not None:
            in_force["MemorySwap"] = limits.memory_bytes + limits.swap_bytes
        return all(stored[key] == in_force.get(key) == value for key, value in body.items())

    def close(self):
        self.journal.close()
        self.api.close()
