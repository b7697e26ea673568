"""A journal in the first release's knobs restores real containers whole."""

import contextlib
import json
import os
import shutil
import sqlite3
import zlib
from pathlib import Path

import pytest

from tests.engines.harness import start, until
from tests.lab.base import run
from tests.lab.daemon import EVRM

pytestmark = pytest.mark.engine

RELEASE = Path(__file__).parents[1] / "fixtures/release-1"
V1_FILES = {
    "file:quota": "cpu.cfs_quota_us",
    "file:weight": "cpu.shares",
    "file:burst": "cpu.cfs_burst_us",
    "file:reservation": "memory.soft_limit_in_bytes",
}


def rebind(path, lab, containers):
    """Point one journal file at this engine, its containers and its CPUs. Returns the entries."""
    with contextlib.closing(sqlite3.connect(path)) as file, file:
        entries = [json.loads(body) for (body,) in file.execute("SELECT body FROM entries")]
        file.execute("DELETE FROM entries")
        for entry in entries:
            entry |= {"id": containers[entry["name"]].id, "endpoint": lab.env["DOCKER_HOST"]}
            cpus = os.sched_getaffinity(lab.pid(containers[entry["name"]]))
            entry["original"]["file:cpuset"] = sorted(cpus)
            row = ("docker", entry["id"], json.dumps(entry))
            checksum = zlib.crc32("\0".join(row).encode())
            file.execute("INSERT INTO entries VALUES (?, ?, ?, ?)", (*row, checksum))
    return entries


def set_as_the_release_did(lab, container, ours):
    last, flags = {knob: values[-1] for knob, values in ours.items()}, []
    if "cpu" in last:
        nano_cpus, quota_us, _ = last["cpu"]
        flags += [f"--cpus={nano_cpus / 1e9}" if nano_cpus else f"--cpu-quota={quota_us}"]
    if "weight" in last:
        flags += [f"--cpu-shares={last['weight']}"]
    if "memory" in last:
        flags += [f"--memory={last['memory'][0]}", f"--memory-swap={last['memory'][1]}"]
    if flags:
        run(["docker", "update", *flags, container.id], env=os.environ | lab.env)
    for knob, name in V1_FILES.items():
        if knob in last:
            value = last[knob][0] if knob == "file:quota" else last[knob]
            lab.cgroup_file(container, name).write_text(str(value))


def settings(lab, container):
    """The kernel's figures, and what the engine would give the container at its next start."""
    container.reload()
    stored = container.attrs["HostConfig"]
    return (
        lab.limits(container),
        lab.cgroup_file(container, V1_FILES["file:burst"]).read_text(),
        [stored[key] for key in ("NanoCpus", "Memory", "MemorySwap", "MemoryReservation")],
        max(stored["CpuQuota"], 0),  # Docker takes no 0 back, and -1 means the same
        stored["CpuShares"] or 1024,
    )


@pytest.mark.parametrize("mode", ["engine", "cgroup"])
@pytest.mark.parametrize("command", ["restore", "run"])
def test_the_owners_settings_come_back(docker_lab, tmp_path, mode, command):
    lab = docker_lab
    if lab.cgroup_version != 1:
        pytest.skip("the journal holds the values of cgroup v1 files")
    kinds = json.loads((RELEASE / "containers.json").read_text())
    containers = {name: lab.run(name, **options) for name, options in kinds.items()}
    before = {name: settings(lab, container) for name, container in containers.items()}
    state = shutil.copytree(RELEASE / mode, tmp_path / "state")
    rebind(state / "journal-copy.db", lab, containers)
    for entry in rebind(state / "journal.db", lab, containers):
        set_as_the_release_did(lab, containers[entry["name"]], entry["ours"])
        assert settings(lab, containers[entry["name"]]) != before[entry["name"]]
    if command == "restore":
        assert run([*EVRM, "restore", "--state-dir", state]).stdout.count(": restored") == 4
    else:
        with start(lab, tmp_path, config=(state / "evrm.toml").read_text()) as daemon:
            until(lambda: daemon.status()["ticks"] > 3, "some ticks")
            assert daemon.stop() == 0
    assert {name: settings(lab, container) for name, container in containers.items()} == before
