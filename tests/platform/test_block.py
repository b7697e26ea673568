"""Which devices are disks, and that a request is counted once."""

import pytest

from evrm.platform import block


@pytest.fixture
def sys(tmp_path):
    def add(name, number, parent=None, slaves=(), **files):
        folder = folders[name] = (folders[parent] if parent else tmp_path / "devices") / name
        (folder / "slaves").mkdir(parents=True)
        (folder / "queue").mkdir()
        files = (
            {"dev": number, "size": 2048, "ro": 0} | files | ({"partition": 1} if parent else {})
        )
        for file, text in files.items():
            (folder / file.replace("_", "/")).write_text(f"{text}\n")
        for slave in slaves:
            (folder / "slaves" / slave).symlink_to(folders[slave])
        for link in [f"dev/block/{number}"] + [f"block/{name}"] * (not parent):
            (tmp_path / link).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / link).symlink_to(folder)

    folders = {}
    add("sda", "8:0", queue_scheduler="none mq-deadline [bfq]")
    add("sda2", "8:2", parent="sda")
    add("dm-0", "252:0", slaves=["sda2"])  # encrypted
    add("dm-1", "252:1", slaves=["dm-0"])  # a logical volume in it
    add("nvme0n1", "259:0", queue_scheduler="[none] bfq")
    add("nvme0c0n1", "259:1", hidden=1)
    add("sdb", "8:16")
    add("md0", "9:0", slaves=["nvme0n1", "sdb"])
    add("loop0", "7:0", ro=1)
    add("loop1", "7:1", size=0)
    add("zram0", "253:0")
    (tmp_path / "fs/cgroup").mkdir(parents=True)
    (tmp_path / "fs/cgroup/io.cost.qos").write_text("259:0 enable=1 ctrl=auto\n8:16 enable=0\n")
    return tmp_path


def test_only_real_disks_are_resources_and_each_says_what_weighs_it(sys):
    found = {disk.name: disk.weighted for disk in block.disks(sys).values()}
    assert found == {"nvme0n1": "io.cost", "sda": "bfq", "sdb": ""}
    assert block.resources(sys)[:2] == ("disk:nvme0n1", "disk_ops:nvme0n1")
    assert {each.device for each in block.weighted_resources(sys)} == {"nvme0n1", "sda"}


@pytest.mark.parametrize(
    ("number", "under"),
    [
        ("8:0", ["8:0"]),
        ("8:2", ["8:0"]),
        ("252:1", ["8:0"]),
        ("9:0", ["259:0", "8:16"]),
        ("0:43", []),
    ],
)
def test_a_partition_or_volume_maps_to_its_disks(sys, number, under):
    assert block.disks_under(number, sys) == tuple(under)


def test_layers_are_never_added(sys):
    io_stat = b"""252:1 rbytes=4096 wbytes=8192 rios=1 wios=2 dbytes=0 dios=0
252:0 rbytes=4096 wbytes=8192 rios=1 wios=2 dbytes=0 dios=0
8:0 rbytes=4096 wbytes=0 rios=1 wios=0 dbytes=0 dios=0
9:0 rbytes=0 wbytes=500 rios=0 wios=5 dbytes=0 dios=0
259:0 rbytes=0 wbytes=500 rios=0 wios=5 dbytes=0 dios=0 cost.usage=7
7:0 \n253:0 rbytes=9 wbytes=9 rios=9 wios=9 dbytes=0 dios=0
"""
    assert block.on_real_disks(block.v2_counts(io_stat), sys) == {
        "8:0": (4096, 8192, 1, 2),
        "259:0": (0, 500, 0, 5),
        "8:16": (0, 0, 0, 0),
    }


def test_cgroup_v1_gives_the_same_counts():
    text = "8:0 Read {}\n8:0 Write {}\n8:0 Sync 1\n8:0 Async 1\n8:0 Total 2\nTotal 2\n"
    files = text.format(4096, 8192).encode(), text.format(1, 2).encode()
    assert block.v1_counts(*files) == {"8:0": (4096, 8192, 1, 2)}
