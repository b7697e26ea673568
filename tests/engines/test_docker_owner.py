"""An owner's updates, aimed at our own on a real engine. Run with -s to see the counts."""

import contextlib
import threading
import time
from collections import Counter

import docker
import pytest

from evrm.backend import Instance, Target
from evrm.config.docker import DockerConfig
from evrm.daemon.journal import Journal
from evrm.daemon.ledger import Ledger
from evrm.errors import DeferredError, EngineError
from evrm.executor.docker import DockerExecutor
from evrm.resources import CPU, MEMORY, MIB

pytestmark = pytest.mark.engine

UPDATES = 50
LEAD_S = 0.04  # between the journal's entry and our write
LOST = "may have been overwritten"


class AimingJournal(Journal):
    """An entry comes just before each write, so the owner can be set off from here."""

    owner = None

    def put(self, entry):
        super().put(entry)
        if owner := self.owner:
            self.owner = None
            owner.start()
            time.sleep(LEAD_S)


class Race:
    def __init__(self, lab, folder):
        self.lab, self.journal = lab, AimingJournal(folder)
        self.container = lab.run("raced", nano_cpus=200_000_000, mem_limit="64m")
        self.api = docker.APIClient(lab.env["DOCKER_HOST"], version="auto")

    def update(self, body):
        url = self.api._url("/containers/{0}/update", self.container.id)
        self.api._post_json(url, data=body).raise_for_status()

    @contextlib.contextmanager
    def ledger(self):
        config = DockerConfig(url=self.lab.env["DOCKER_HOST"])
        with contextlib.closing(DockerExecutor(config)) as executor:
            yield Ledger("docker", executor, self.journal, self.container.id, "raced")

    def raise_to(self, ledger, ceilings):
        target = Target(dict.fromkeys(ceilings, 0.0), ceilings)
        ledger.apply(Instance(self.container.id, "raced"), target, ledger.refresh())

    def run(self, ours, owners, offset_s):
        """One of our writes with the owner's beside it, and then a restore."""
        self.update({"NanoCpus": 200_000_000, "Memory": 64 * MIB, "MemorySwap": 128 * MIB})
        owner = self.journal.owner = threading.Timer(LEAD_S + offset_s, self.update, [owners])
        with self.ledger() as ledger:
            with contextlib.suppress(EngineError):  # the read-back may meet the owner's values
                self.raise_to(ledger, ours)
            owner.join()
        with self.ledger() as ledger:
            assert ledger.restore() == []

    def holds(self, body):
        """Whether the engine and the kernel both have these values."""
        stored = self.api.inspect_container(self.container.id)["HostConfig"]
        limits = self.lab.limits(self.container)
        in_force = {
            "NanoCpus": round(limits.cores * 1e9),
            "Memory": limits.memory_bytes,
            "MemorySwap": limits.memory_bytes + limits.swap_bytes,
        }
        return all(stored[key] == in_force[key] == value for key, value in body.items())


@pytest.fixture
def race(docker_lab, tmp_path):
    made = Race(docker_lab, tmp_path)
    yield made
    made.journal.close()
    made.api.close()


@pytest.mark.parametrize(("first_ms", "last_ms"), [(-30, 30), (0, 6)], ids=["spread", "closest"])
def test_no_update_by_an_owner_is_lost_in_silence(race, caplog, first_ms, last_ms):
    counts = Counter(stood=0, reported=0, lost=0)
    remarks = Counter()
    for i in range(UPDATES):
        memory = {"Memory": (200 + i) * MIB, "MemorySwap": (300 + 2 * i) * MIB}
        cpu = {"NanoCpus": (60 + i) * 10_000_000}
        owners = (memory, cpu, memory | cpu)[i % 3]
        ours = ({MEMORY: 96 * MIB}, {CPU: 0.4}, {MEMORY: 96 * MIB, CPU: 0.4})[i // 3 % 3]
        caplog.clear()
        race.run(ours, owners, (first_ms + (last_ms - first_ms) * i / (UPDATES - 1)) / 1000)
        stood, reported = race.holds(owners), LOST in caplog.text
        counts["stood" if stood else "reported" if reported else "lost"] += 1
        remarks["put back"] += "putting back" in caplog.text
        remarks["stood, yet warned of"] += stood and reported
    print(f"\n{first_ms} to {last_ms} ms from our write: {dict(counts)}; {dict(remarks)}")
    assert counts["lost"] == 0
    assert counts["stood"] >= 0.8 * UPDATES


def test_our_own_updates_and_an_owners_between_them_raise_no_alarm(race, caplog):
    with race.ledger() as ledger:
        for i in range(20):
            race.raise_to(ledger, {CPU: 0.3 + i / 50, MEMORY: (100 + i) * MIB})
            if i % 5 == 4:
                race.update({"NanoCpus": (10 + i) * 10_000_000})
                with contextlib.suppress(DeferredError):
                    race.raise_to(ledger, {MEMORY: 99 * MIB})
        assert ledger.restore() == []
    assert race.holds({"NanoCpus": 290_000_000, "Memory": 64 * MIB})
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
