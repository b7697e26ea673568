"""Cgroup v2 folders that are instances themselves: their ids, and whose they are."""

import functools
import os
from pathlib import Path
from urllib.parse import quote, unquote

from evrm.platform.cgroup import CgroupPaths, read_text

MOUNT = Path("/sys/fs/cgroup")
_CONTAINER_ID = "[0-9a-f]" * 64
# How engines name the cgroups that they make, under the systemd driver and without it.
_ENGINES = {
    "Kubernetes": ("kubepods", "kubepods*.slice", "kubepods*/*", "kubepods/*/*"),
    "Docker": (f"docker-{_CONTAINER_ID}.scope",),
    "Podman": ("libpod-*", "libpod_parent"),
    "a container engine": (_CONTAINER_ID, f"*-{_CONTAINER_ID}.scope"),
    "LXC": ("lxc.payload.*", "lxc.monitor.*"),
    "libvirt or systemd-machined": ("machine.slice/*", "machine-*.scope", "*.libvirt-*"),
}


def make_id(name: str, inode: int) -> str:
    """Names are reused at any time, but a cgroup's or tmpfs file's inode only after a boot."""
    return f"{quote(os.fsencode(name), safe='@')}/{_boot()}-{inode}"


def name_in(id: str) -> str:
    return unquote(id.partition("/")[0], errors="surrogateescape")


@functools.cache
def _boot() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text()[:8]


def paths_of(folder: Path) -> CgroupPaths:
    return CgroupPaths({"": folder})


def is_populated(folder: Path) -> bool:
    return "populated 1" in (read_text(folder / "cgroup.events") or "")


def engine_of(folder: Path) -> str | None:
    """The engine that made a cgroup, if that can be told from its name or its parent's."""
    return next((name for name, globs in _ENGINES.items() if any(map(folder.match, globs))), None)


def holds_us(folder: Path) -> bool:
    """Whether this process runs in that cgroup, or below it."""
    lines = os.fsdecode(Path("/proc/self/cgroup").read_bytes()).splitlines()
    return any((MOUNT / line[4:]).is_relative_to(folder) for line in lines if line[:3] == "0::")
