"""Tell which instance each row is about."""

import re
import unicodedata
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from evrm_envs.traces.table import Chunk, key_of, quoted

_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


def number_instances(
    chunk: Chunk, role: str, seen: dict[tuple[str, str], int]
) -> NDArray[np.int32]:
    """The number of each row's instance. New ones are added to `seen`, by name and backend."""
    cells = chunk.cells[role]
    pairs = list(zip(cells, chunk.cells.get("backend", [""] * len(cells)), strict=True))
    numbers = dict.fromkeys(pairs, 0)
    for cell, backend in numbers:
        name = _clean(cell, recorded=chunk.table.format == "recording")
        if not name:
            raise chunk.error(role, cells.index(cell), "is no name: name the instance in each row")
        numbers[cell, backend] = seen.setdefault((name, backend and key_of(backend)), len(seen))
    return np.array([numbers[pair] for pair in pairs], np.int32)


def lookalikes(names: set[str]) -> list[str]:
    """Docker tells `web` from `Web`, so they stay apart; but one may be a slip of the hand."""
    seen: dict[str, str] = {}
    return [
        f"{quoted(twin)} and {quoted(name)} are two instances; spell them alike if not"
        for name in sorted(names)
        if (twin := seen.setdefault(name.casefold().rstrip("."), name)) != name
    ]


@lru_cache(maxsize=2**14)
def _clean(cell: str, *, recorded: bool) -> str:
    if recorded and re.match(r"'+[=+\-@\t\r]", cell):
        cell = cell[1:]  # the recorder's guard against spreadsheet formulas
    name = re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", _COLOUR_CODE.sub("", cell))
    return unicodedata.normalize("NFKC", name.strip())
