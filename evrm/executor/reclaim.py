"""Asking the kernel to take memory from a cgroup v2 folder. It leaves no setting behind."""

import errno
import os
from pathlib import Path

from evrm.core.errors import EngineError
from evrm.platform.cgroup import read_text

_FILE = "memory.reclaim"
_HARMLESS = (errno.EAGAIN, errno.EINVAL)  # too little to take; a word that this kernel lacks


def obstacle(folder: Path | None) -> str | None:
    """Why the kernel cannot be asked, and the cure."""
    if folder is None or not (folder / "memory.current").exists():
        return "it needs cgroup v2, on the host that EVRM runs on"
    if not (folder / _FILE).exists():
        return "it needs Linux 5.19 or later"
    if not os.access(folder / _FILE, os.W_OK):
        return "its cgroup is read-only; run as root, with /sys/fs/cgroup mounted writable"
    return None


def may_swap(folder: Path) -> bool:
    """A ban may be on a slice or pod above it, which its engine does not tell of."""
    return all(read_text(each / "memory.swap.max") != "0" for each in (folder, *folder.parents))


def move_out(folder: Path, amount_bytes: int) -> bool:
    """Take its coldest pages of any kind. False if it had fewer to give."""
    return _ask(folder, str(amount_bytes))


def drop_cache(folder: Path, amount_bytes: int, host_has_swap: bool) -> None:
    """Take file cache alone. Before Linux 6.11 that can be done only where nothing can swap."""
    can_swap = host_has_swap and may_swap(folder)
    _ask(folder, f"{amount_bytes} swappiness=0" if can_swap else str(amount_bytes))


def _ask(folder: Path, request: str) -> bool:
    try:
        with (folder / _FILE).open("wb", buffering=0) as file:
            os.write(file.fileno(), request.encode())
    except OSError as error:
        if error.errno in _HARMLESS or not folder.exists():
            return False
        raise EngineError(f"the kernel refused to reclaim its memory: {error.strerror}") from None
    return True
