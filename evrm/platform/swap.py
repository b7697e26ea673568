"""The host's swap, and the part of it that is compressed memory: zram and zswap."""

from dataclasses import dataclass
from pathlib import Path

from evrm.platform.cgroup import read_text

_KIB = 1024
_FULL = 0.8  # the rest is the kernel's, for when the host or an instance runs short


@dataclass(frozen=True)
class Store:
    kinds: tuple[str, ...] = ()  # of "zram", "zswap" and "disk"; none without swap
    size_bytes: float = 0.0
    used_bytes: float = 0.0
    room_bytes: float = 0.0  # what offload may still put there
    original_bytes: float = 0.0  # of the pages that are held compressed
    compressed_bytes: float = 0.0


def read_store(proc: Path = Path("/proc"), sys: Path = Path("/sys")) -> Store:
    kinds, size_bytes, used_bytes = set(), 0.0, 0.0
    rooms: dict[int, float] = {}  # by priority
    original_bytes = compressed_bytes = 0.0
    for line in (read_text(proc / "swaps") or "").splitlines()[1:]:
        name, _, size_kib, used_kib, priority = line.split()
        size, used = int(size_kib) * _KIB, int(used_kib) * _KIB
        room = _FULL * size - used
        zram = read_text(sys / "block" / Path(name).name / "mm_stat")
        if zram:
            original, compressed, taken, limit = map(int, zram.split()[:4])
            original_bytes += original
            compressed_bytes += compressed
            room = min(room, _FULL * limit - taken) if limit else room
        kinds.add("zram" if zram else "disk")
        size_bytes, used_bytes = size_bytes + size, used_bytes + used
        rooms[int(priority)] = rooms.get(int(priority), 0) + max(room, 0)
    room_bytes = rooms[max(rooms)] if rooms else 0  # the kernel fills the highest to the brim first
    if kinds and read_text(sys / "module/zswap/parameters/enabled") == "Y":
        kinds.add("zswap")
        kib = dict(line.split()[:2] for line in (proc / "meminfo").read_text().splitlines())
        original_bytes += int(kib.get("Zswapped:", 0)) * _KIB
        compressed_bytes += int(kib.get("Zswap:", 0)) * _KIB
    sizes = size_bytes, used_bytes, room_bytes, original_bytes, compressed_bytes
    return Store(tuple(sorted(kinds)), *sizes)
