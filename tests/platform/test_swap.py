"""The host's swap as /proc and /sys show it, and what `doctor` makes of it."""

import pytest

from evrm.core.resources import MIB
from evrm.executor import reclaim
from evrm.platform.swap import read_store
from evrm.views.offload import offload_finding

SWAPS = "Filename Type Size Used Priority\n"
READY = {
    "proc/swaps": SWAPS + "/dev/zram0 partition 1024000 102400 100\n",
    "proc/meminfo": "Zswap: 1024 kB\nZswapped: 4096 kB\n",
    "proc/pressure/memory": "some total=0\n",
    "proc/sys/kernel/osrelease": "6.12.43+deb13-amd64\n",
    "sys/fs/cgroup/cgroup.controllers": "memory\n",
    "sys/block/zram0/mm_stat": f"{100 * MIB} {30 * MIB} {32 * MIB} 0 0 0 0 0 0\n",
}


def tree(root, **changes):
    for name, text in (READY | changes).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if text is not None:
            (root / name).write_text(text)
    return root / "proc", root / "sys"


@pytest.mark.parametrize(
    ("changes", "kinds", "room_mib", "compressed_mib"),
    [
        ({}, ("zram",), 700, 30),
        ({"sys/block/zram0/mm_stat": f"0 0 {32 * MIB} {50 * MIB} 0"}, ("zram",), 8, 0),
        (
            {"proc/swaps": READY["proc/swaps"] + "/swap file 999999 0 -2\n"},
            ("disk", "zram"),
            700,
            30,
        ),
        ({"proc/swaps": SWAPS, "sys/module/zswap/parameters/enabled": "Y"}, (), 0, 0),
        (
            {
                "proc/swaps": SWAPS + "/my\\040swap file 10240 9000 -2\n",
                "sys/module/zswap/parameters/enabled": "Y\n",
            },
            ("disk", "zswap"),
            0,
            1,
        ),
    ],
)
def test_the_store(tmp_path, changes, kinds, room_mib, compressed_mib):
    store = read_store(*tree(tmp_path, **changes))
    assert store.kinds == kinds
    assert (store.room_bytes, store.compressed_bytes) == (room_mib * MIB, compressed_mib * MIB)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, "zram, 100MiB of 1000MiB used"),
        ({"proc/swaps": SWAPS}, "install systemd-zram-generator"),
        ({"proc/swaps": SWAPS + "/dev/zram0 partition 1000 900 1\n"}, "enlarge it"),
        ({"sys/fs/cgroup/cgroup.controllers": None}, "unified_cgroup_hierarchy"),
        ({"proc/sys/kernel/osrelease": "5.15.0-91-generic"}, "Linux 5.19"),
        ({"proc/pressure/memory": None}, "psi=1"),
        ({"proc/sys/vm/swappiness": "0\n"}, "vm.swappiness"),
    ],
)
def test_doctor_names_what_offload_lacks(tmp_path, changes, words):
    ready, text = offload_finding(*tree(tmp_path, **changes))
    assert words in text
    assert ready == (not changes)


@pytest.mark.parametrize(
    ("host_has_swap", "swap_max", "asked"),
    [(True, "max", "4096 swappiness=0"), (True, "0", "4096"), (False, "max", "4096")],
)
def test_a_drop_of_cache_never_swaps(tmp_path, host_has_swap, swap_max, asked):
    (tmp_path / "memory.swap.max").write_text(swap_max)
    reclaim.drop_cache(tmp_path, 4096, host_has_swap)
    assert (tmp_path / "memory.reclaim").read_text() == asked


def test_a_ban_on_swap_holds_for_the_groups_below(tmp_path):
    (unit := tmp_path / "a.slice/b.service").mkdir(parents=True)
    (unit / "memory.swap.max").write_text("max\n")
    assert reclaim.may_swap(unit)
    (unit.parent / "memory.swap.max").write_text("0\n")
    assert not reclaim.may_swap(unit)
