"""Disks on cgroup v2: caps under a logical volume, and weights where the host has them."""

import contextlib
from pathlib import Path

import pytest

from evrm.core.resources import MIB
from tests.engines.harness import NO_STARTUP, until
from tests.lab.base import run
from tests.lab.disks import Disk, until_rates
from tests.lab.docker import CGROUPS
from tests.lab.modern_groups import Units
from tests.lab.modern_inside import Service
from tests.lab.modern_settings import differences

pytestmark = pytest.mark.timeout(600)


@contextlib.contextmanager
def loop_disk(file):
    run(["truncate", "--size=64M", file])
    name = Path(run(["losetup", "--find", "--show", file]).stdout.strip()).name
    try:
        yield Disk.named(name)
    finally:
        run(["losetup", "--detach", f"/dev/{name}"])


@pytest.fixture
def disks():
    """One that holds a volume, one with BFQ, and one with io.cost."""
    run(["modprobe", "--all", "loop", "dm_mod", "bfq"])
    with contextlib.ExitStack() as undo:
        plain, bfq, costed = (undo.enter_context(loop_disk(f"/dev/shm/disk{n}")) for n in range(3))
        table = f"0 65536 linear {plain.path} 2048"
        run(["dmsetup", "create", "volume", "--noudevsync", "--table", table])
        undo.callback(run, ["dmsetup", "remove", "--noudevsync", "--retry", "volume"])
        Path(f"/sys/block/{bfq.name}/queue/scheduler").write_text("bfq")
        (CGROUPS / "io.cost.qos").write_text(f"{costed.number} enable=1")
        yield plain, bfq, costed


def test_a_volumes_disk_is_capped_weights_are_used_where_they_work_and_a_kill_is_restored(disks):
    (plain, bfq, costed), lab = disks, Units()
    reading = ["/bin/sh", "-c", "while dd if=/dev/dm-0 of=/dev/null bs=1M iflag=direct; do :; done"]
    config = f'manage = "reader.service"\n{NO_STARTUP}[pool]\ndisk = "6MiB/s"\n'
    config += '[[instances]]\nmatch = "reader.service"\nclass = "best-effort"\n'
    try:
        reader = lab.run("reader", reading, "StandardError=null")
        before, folder = lab.settings([reader]), reader.folder
        with Service(lab, config) as service:
            until(lambda: plain.caps(folder), "a cap")
            until_rates(plain, [folder], lambda capped: 4 < capped < 7.5)
            seen = f"disk:{plain.name}"
            until(lambda: 4 * MIB < service.instance(reader.name)[seen]["usage"] < 8 * MIB, "use")
            assert not any("dm-" in name for name in service.status()["pool"])
            assert (
                bfq.words(folder / "io.bfq.weight") == costed.words(folder / "io.weight") == ["4"]
            )
            assert bfq.caps(folder) == costed.caps(folder) == {}
            assert (service.faults(), service.alarms()) == ([], [])
            service.kill()
        assert differences(before, lab.settings([reader])) == {}
        assert plain.caps(folder) == {}
    finally:
        lab.clear()
