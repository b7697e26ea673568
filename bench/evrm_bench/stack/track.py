"""The kernel's figures for the host and each service, over a run."""

import time
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path

from evrm.platform.host import busy_cpu_s, idle_cpu_s
from evrm_bench.results import StackTrack
from evrm_bench.stack import cpus, host


class Tracker:
    def __init__(self, cgroups: Mapping[str, Path]) -> None:
        self._cgroups, self._start_s = cgroups, time.monotonic()
        self._zram = {(folder / "dev").read_bytes().strip() for folder in host.zram_folders()}
        self.track = StackTrack(services={name: {} for name in cgroups})

    def now_s(self) -> float:
        return time.monotonic() - self._start_s

    def mark(self, phase: str) -> None:
        """Take a sample, which is the first of `phase` and the last of the phase before."""
        self.track.phases[phase] = len(self.track.time_s)
        self.sample()

    def sample(self) -> float:
        """Returns the memory occupied."""
        readings = {name: _read(cgroup, self._zram) for name, cgroup in self._cgroups.items()}
        store_bytes = host.store_bytes()
        occupied_bytes = store_bytes + sum(each["memory_bytes"] for each in readings.values())
        whole = {"memory_bytes": occupied_bytes, "store_bytes": store_bytes, "cpu_s": busy_cpu_s()}
        idle_s = idle_cpu_s()
        whole["serving_idle_s"] = sum(idle_s[cpu] for cpu in cpus.SERVING) / len(cpus.SERVING)
        self.track.time_s.append(round(self.now_s(), 3))
        _append(self.track.host, whole)
        for name, reading in readings.items():
            _append(self.track.services[name], reading)
        return occupied_bytes


def _append(series: dict[str, list[float]], reading: Mapping[str, float]) -> None:
    for key, value in reading.items():
        series.setdefault(key, []).append(value)


def _read(cgroup: Path, zram: set[bytes]) -> dict[str, float]:
    def words(name: str) -> list[bytes]:
        with open(f"{cgroup}/{name}", "rb", buffering=0) as file:  # noqa: PTH123, pathlib is slow
            return file.read().split()

    def stat(key: bytes) -> int:
        return int(stats[stats.index(key) + 1])

    stats, io = words("memory.stat"), words("io.stat")
    disks = {
        device: int(word.removeprefix(b"rbytes="))
        for device, word in pairwise(io)
        if word.startswith(b"rbytes=") and device not in zram
    }
    return {
        "memory_bytes": int(words("memory.current")[0]),
        "anon_bytes": stat(b"anon"),
        "file_bytes": stat(b"file"),
        "shmem_bytes": stat(b"shmem"),  # a part of file, but it leaves by swap
        "swap_bytes": int(words("memory.swap.current")[0]),
        "cpu_s": int(words("cpu.stat")[1]) / 1e6,
        "stall_s": int(words("memory.pressure")[4].removeprefix(b"total=")) / 1e6,
        "io_stall_s": int(words("io.pressure")[4].removeprefix(b"total=")) / 1e6,
        "anon_refaults": stat(b"workingset_refault_anon"),
        # Nothing new is read, and the kernel's own count misses the files that it has forgotten.
        "file_refaults": sum(disks.values()) // host.PAGE_BYTES,
    }
