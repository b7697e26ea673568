"""Autothrottle's format: one line a second, holding that second's number of requests."""

import re
from collections.abc import Iterator
from itertools import islice

import numpy as np

from evrm_envs.traces.assemble import Piece
from evrm_envs.traces.files import HEADER_SEARCH_LINES, TextFile, stem
from evrm_envs.traces.numbers import read_numbers
from evrm_envs.traces.options import TraceOptions
from evrm_envs.traces.table import DECORATION, UNKNOWN, Table, key_of
from evrm_envs.traces.trace import joined

_COUNT = re.compile(r"\d+(\.\d+)?(e\+?\d+)?", re.I)
_TITLES = ("rps", "requests", "requestspersecond", "requestss", "reqs")


class _Lines(Table):
    def rows(self) -> Iterator[tuple[int, list[str]]]:
        for number, line in islice(enumerate(self.file.lines(), 1), self.header_line, None):
            cell = line.strip()
            # Each line is a second, so an unknown one keeps its place.
            if cell.isdigit() or (cell and UNKNOWN.fullmatch(cell)) or not DECORATION.match(cell):
                yield number, [cell.strip('"')]


def read_rates(file: TextFile, options: TraceOptions) -> Piece | None:
    """None if the file holds something else."""
    head = [line.strip().strip('"') for line in file.head[:HEADER_SEARCH_LINES]]
    start = next((i for i, line in enumerate(head) if _COUNT.fullmatch(line)), None)
    body = [line for line in head[start:] if not DECORATION.match(line)]
    counts = sum(bool(_COUNT.fullmatch(line)) for line in body)
    # Any other title right above the numbers says that they are something else.
    above = head[start - 1] if start else ""
    fits_above = DECORATION.match(above) or key_of(above) in _TITLES
    if start is None or counts <= len(body) / 2 or not fits_above:
        return None
    table = _Lines(file, options, ["requests"], ["cpu"], ",", start, "autothrottle")
    cpu = joined(read_numbers(c, "cpu", {}, options.request_cpu_ms / 1000) for c in table.chunks())
    file.close()
    file.note(
        f"load only: each line is one second's requests, and cpu assumes "
        f"{options.request_cpu_ms:g} ms a request (--request-cpu-ms)"
    )
    time_s, notes = np.arange(cpu.size, dtype=np.float64), tuple(file.notes)
    return Piece(file.path, table.format, stem(file.path), True, "", time_s, {"cpu": cpu}, notes)
