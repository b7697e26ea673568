"""A smaller host, made by locking memory, so that kswapd reclaims from the whole stack."""

import contextlib
import mmap
from collections.abc import Iterator
from pathlib import Path

from evrm.core.resources import MIB
from evrm_bench.stack import host

_MAP_LOCKED = 0x2000  # Python does not name it
_PIECE_BYTES = int(MIB)  # too small for a huge page, which would set off compaction
_OOM_SCORE = Path("/proc/self/oom_score_adj")


class Ballast:
    def __init__(self) -> None:
        self._pieces: list[mmap.mmap] = []

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Starts by taking nearly all that is free, which costs the stack nothing."""
        before = _OOM_SCORE.read_text()
        _OOM_SCORE.write_text("-1000")  # a real small host would have no ballast to kill
        try:
            with _locked(max(_spare_bytes() - 64 * _PIECE_BYTES, _PIECE_BYTES)):
                yield
        finally:
            self._pieces.clear()
            _OOM_SCORE.write_text(before)

    def leave(self, room_bytes: float, occupied_bytes: float) -> None:
        """Steered by what the stack occupies, since other programs' cache gives way as well."""
        change = round((occupied_bytes + _spare_bytes() - room_bytes) / _PIECE_BYTES)
        del self._pieces[: max(-change, 0)]
        self._pieces += [_locked(_PIECE_BYTES) for _ in range(change)]


def _spare_bytes() -> int:
    return host.spare_bytes(Path("/proc/zoneinfo").read_text())


def _locked(size_bytes: int) -> mmap.mmap:
    return mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | _MAP_LOCKED)
