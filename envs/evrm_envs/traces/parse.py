"""Recognise the format of one file, and turn its rows into arrays for each instance."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, pairwise

import numpy as np

from evrm.core.errors import EvrmError
from evrm.telemetry.store import VERSION as RECORDING_VERSION
from evrm_envs.traces.assemble import Piece, sort_by
from evrm_envs.traces.files import NotATraceError, TextFile, stem
from evrm_envs.traces.formats import DOCKER_STATS, FORMATS, PLAIN, RECORDING, Format, title_unit
from evrm_envs.traces.header import find_table
from evrm_envs.traces.instances import lookalikes, number_instances
from evrm_envs.traces.numbers import read_numbers
from evrm_envs.traces.options import TraceOptions
from evrm_envs.traces.table import (
    DECORATION,
    NAME_ROLES,
    NO_SEPARATOR,
    Chunk,
    Table,
    key_of,
    quoted,
)
from evrm_envs.traces.times import time_reader

_RECORDING_MARK = re.compile(r'^"?# ?evrm-recording +([^\s,;"]+)', re.I | re.M)
_REQUEST_COUNT = re.compile(r"\d+(\.\d+)?(e\+?\d+)?", re.I)
_REQUEST_TITLES = ("rps", "requests", "requestspersecond", "requestss", "reqs")
_EXPECTED = "a plain trace has a header with time and any of cpu, memory, net_in, net_out"


def parse(file: TextFile, options: TraceOptions) -> list[Piece]:
    if not any(line.strip() for line in file.lines()):
        raise NotATraceError(f"{file.path} is empty: export it again.")
    mark = _RECORDING_MARK.search("".join(file.head), 0, 1000)
    if mark and mark[1] != str(RECORDING_VERSION):
        raise EvrmError(
            f"{file.path} is evrm-recording version {quoted(mark[1])}, and this EVRM reads "
            f"version {RECORDING_VERSION}: upgrade EVRM to read it."
        )
    found = find_table(file, (RECORDING,) if mark else FORMATS, options)
    return list(_parse_table(*found)) if found else [_parse_request_rates(file, options)]


def _parse_table(form: Format, table: Table) -> Iterator[Piece]:
    file, path = table.file, table.file.path
    chunks = _without_docker_totals(table) if form is DOCKER_STATS else table.chunks()
    if (first := next(chunks, None)) is None:
        raise NotATraceError(f"{path} has a header but no rows: export it again.")
    ignored = [t for t, role in zip(table.titles, table.roles, strict=True) if t and not role]
    if form is PLAIN and ignored:
        file.note(f"ignored the columns {', '.join(map(quoted, ignored))}")
    read_times = time_reader(
        first, title_unit(table, "time") if form is PLAIN else None, form.dated
    )
    filled = (r for r in first.present(NAME_ROLES) if any(any(c.cells[r]) for c in table.chunks()))
    name_role = next(filled, None)

    # A bytearray grows in place, where joining the chunks' arrays would hold them twice.
    columns: dict[str, bytearray] = defaultdict(bytearray)
    numbers, instances = bytearray(), dict[tuple[str, str], int]()
    for chunk in chain([first], chunks):
        for key, values in ({"time": read_times(chunk)} | form.convert(chunk)).items():
            columns[key] += values.tobytes()
        if name_role:
            numbers += number_instances(chunk, name_role, instances).tobytes()
    file.close()

    series = {key: np.frombuffer(column) for key, column in columns.items()}
    ends = [series["time"].size]
    if len(instances) > 1:
        sort_by(instance := np.frombuffer(numbers, np.int32), series.values())
        ends = np.cumsum(np.bincount(instance)).tolist()
    notes = (*file.notes, *lookalikes({name for name, _ in instances}))
    for (name, backend), span in zip(instances or [("", "")], pairwise([0, *ends]), strict=True):
        own = {key: values[slice(*span)] for key, values in series.items()}
        time_s = own.pop("time")
        yield Piece(path, form.name, name or stem(path), not name, backend, time_s, own, notes)


def _without_docker_totals(table: Table) -> Iterator[Chunk]:
    for chunk in table.chunks():
        cells = chunk.cells
        if "container" in cells:
            cells = cells[cells["container"].str.strip().str.upper() != "ALL"]
        if len(cells) < len(chunk.cells):
            table.file.note("dropped the collector's total rows (container ALL)")
        if len(cells):
            yield Chunk(table, cells)


def _parse_request_rates(file: TextFile, options: TraceOptions) -> Piece:
    """Autothrottle's format: one line a second, holding that second's number of requests."""
    path, head = file.path, [line.strip().strip('"') for line in file.head]
    start = next((i for i, line in enumerate(head) if _REQUEST_COUNT.fullmatch(line)), None)
    body = [line for line in head[start:] if not DECORATION.match(line)]
    counts = sum(bool(_REQUEST_COUNT.fullmatch(line)) for line in body)
    # Any other title right above the numbers says that they are something else.
    above = head[start - 1] if start else ""
    fits_above = DECORATION.match(above) or key_of(above) in _REQUEST_TITLES
    if start is None or counts <= len(body) / 2 or not fits_above:
        first = quoted(next((line for line in head if line), ""))
        raise NotATraceError(f"{path} starts with {first}, in no known format: {_EXPECTED}.")
    column = bytearray()
    for chunk in Table(file, options, ["requests"], ["cpu"], NO_SEPARATOR, start).chunks():
        column += read_numbers(chunk, "cpu", {}, options.request_cpu_ms / 1000).tobytes()
    file.close()
    file.note(
        f"load only: each line is one second's requests, and cpu assumes "
        f"{options.request_cpu_ms:g} ms a request (--request-cpu-ms)"
    )
    cpu = np.frombuffer(column)
    time_s, notes = np.arange(cpu.size, dtype=np.float64), tuple(file.notes)
    return Piece(path, "autothrottle", stem(path), True, "", time_s, {"cpu": cpu}, notes)
