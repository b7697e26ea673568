"""Recognise the format of one file, and split its rows by instance."""

import re
import unicodedata
from collections import defaultdict
from dataclasses import replace
from functools import lru_cache
from itertools import compress, islice
from pathlib import Path

import numpy as np

from evrm.core.errors import EvrmError
from evrm.telemetry.store import VERSION as RECORDING_VERSION
from evrm_envs.traces.assemble import Piece
from evrm_envs.traces.files import NotATraceError, stem
from evrm_envs.traces.formats import DOCKER_STATS, FORMATS, PLAIN, RECORDING, Format, title_unit
from evrm_envs.traces.numbers import is_unknown, read_numbers
from evrm_envs.traces.options import TraceOptions
from evrm_envs.traces.table import (
    HEADER_SEARCH_LINES,
    NAME_ROLES,
    Header,
    Table,
    candidate_headers,
    is_decoration,
    key_of,
    lines_of,
    quoted,
    read_table,
)
from evrm_envs.traces.times import read_times

_RECORDING_MARK = re.compile(r'^"?# ?evrm-recording +([^\s,;"]+)', re.I | re.M)
_REQUEST_COUNT = re.compile(r"\d+(\.\d+)?(e\+?\d+)?", re.I)
_REQUEST_TITLES = ("rps", "requests", "requestspersecond", "requestss", "reqs")
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_EXPECTED = "a plain trace has a header with time and any of cpu, memory, net_in, net_out"


def parse(path: Path, text: str, notes: list[str], options: TraceOptions) -> list[Piece]:
    if not text or text.isspace():
        raise NotATraceError(f"{path} is empty: export it again.")
    recorded = _is_recording(path, text)
    found = _find_header(path, text, (RECORDING,) if recorded else FORMATS)
    if found is None:
        return [_parse_request_rates(path, text, notes, options)]
    form, header, columns = found
    table = read_table(path, text, header, columns, notes, may_be_torn=recorded)
    if form is DOCKER_STATS:
        table = _without_docker_totals(table)
    if not table.line_numbers:
        raise NotATraceError(f"{path} has a header but no rows: export it again.")
    ignored = [t for i, t in enumerate(header.titles) if t and i not in columns.values()]
    if form is PLAIN and ignored:
        notes.append(f"ignored the columns {', '.join(map(quoted, ignored))}")

    unit_s = title_unit(table, "time") if form is PLAIN else None
    time_s = read_times(table, options, unit_s, dated=form.dated)
    series = form.convert(table, options)
    return [
        Piece(
            path=path,
            format=form.name,
            name=name or stem(path),
            named_by_file=not name,
            backend=backend,
            time_s=time_s[rows],
            series={key: values[rows] for key, values in series.items()},
            notes=tuple(notes),
        )
        for (name, backend), rows in _rows_by_instance(table, recorded=recorded).items()
    ]


def _is_recording(path: Path, text: str) -> bool:
    mark = _RECORDING_MARK.search(text, 0, 1000)
    if mark and mark[1] != str(RECORDING_VERSION):
        raise EvrmError(
            f"{path} is evrm-recording version {quoted(mark[1])}, and this EVRM reads version "
            f"{RECORDING_VERSION}: upgrade EVRM to read it."
        )
    return mark is not None


def _find_header(
    path: Path, text: str, formats: tuple[Format, ...]
) -> tuple[Format, Header, dict[str, int]] | None:
    near_miss = None
    for header in candidate_headers(text):
        if header.titles and header.titles[0].startswith("#") and header.separator == " ":
            continue  # a comment that merely mentions time and cpu
        fits = []
        for form in formats:
            roles = [_role(form, title) for title in header.titles]
            if "date" in roles and "time" not in roles:
                roles[roles.index("date")] = "time"
            if any(role in form.telling_roles for role in roles):
                fits.append((form, roles))
        if not fits:
            continue
        form, roles = max(fits, key=lambda fit: ("time" in fit[1], len(set(fit[1]) - {None})))
        if header.separator == " " and roles.count(None) > 0:
            continue  # a title in prose
        if "time" not in roles:
            near_miss = near_miss or header
            continue
        return form, header, _columns(path, header, roles)
    if near_miss:
        raise NotATraceError(
            f"{path} line {near_miss.lines_before_body}: the header "
            f"{quoted(', '.join(near_miss.titles))} has no time column: add one named time, "
            "with seconds or dates."
        )
    return None


@lru_cache(maxsize=4096)
def _role(form: Format, title: str) -> str | None:
    return form.roles(title) if len(title) < 100 else None


def _columns(path: Path, header: Header, roles: list[str | None]) -> dict[str, int]:
    columns: dict[str, int] = {}
    for position, role in enumerate(roles):
        if role in columns:
            raise EvrmError(
                f"{path} line {header.lines_before_body}: the columns "
                f"{quoted(header.titles[columns[role]])} and {quoted(header.titles[position])} "
                f"both give {role}: rename or remove one."
            )
        if role:
            columns[role] = position
    return columns


def _without_docker_totals(table: Table) -> Table:
    keep = [cell.strip().upper() != "ALL" for cell in table.cells.get("container", [])]
    if all(keep):
        return table
    table.notes.append("dropped the collector's total rows (container ALL)")
    return replace(
        table,
        cells={role: list(compress(cells, keep)) for role, cells in table.cells.items()},
        line_numbers=list(compress(table.line_numbers, keep)),
    )


def _rows_by_instance(table: Table, *, recorded: bool) -> dict[tuple[str, str], list[int]]:
    """Row numbers by instance name and backend. The name is empty if the file gives none."""
    count = len(table.line_numbers)
    role = next((r for r in NAME_ROLES if any(table.cells.get(r, ()))), None)
    if role is None:
        return {("", ""): list(range(count))}
    cells = table.cells[role]
    names = {cell: _clean_name(cell, recorded=recorded) for cell in dict.fromkeys(cells)}
    for cell, name in names.items():
        if not name:
            raise table.error(role, cells.index(cell), "is no name: name the instance in each row")
    _note_lookalikes(table, set(names.values()))
    rows = defaultdict(list)
    backends = table.cells.get("backend", [""] * count)
    backend_keys = {backend: key_of(backend) for backend in set(backends)}
    for row, (cell, backend) in enumerate(zip(cells, backends, strict=True)):
        rows[names[cell], backend_keys[backend]].append(row)
    return rows


def _note_lookalikes(table: Table, names: set[str]) -> None:
    """Docker tells `web` from `Web`, so they stay apart; but one may be a slip of the hand."""
    seen: dict[str, str] = {}
    for name in sorted(names):
        first = seen.setdefault(name.casefold().rstrip("."), name)
        if first != name:
            table.notes.append(
                f"{quoted(first)} and {quoted(name)} are two instances; spell them alike if not"
            )


def _clean_name(cell: str, *, recorded: bool) -> str:
    if recorded and re.match(r"'+[=+\-@\t\r]", cell):
        cell = cell[1:]  # the recorder's guard against spreadsheet formulas
    name = re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", _COLOUR_CODE.sub("", cell))
    return unicodedata.normalize("NFKC", name.strip())


def _parse_request_rates(path: Path, text: str, notes: list[str], options: TraceOptions) -> Piece:
    """Autothrottle's format: one line a second, holding that second's number of requests."""
    head = [line.strip().strip('"') for line in islice(lines_of(text), HEADER_SEARCH_LINES)]
    start = next((i for i, line in enumerate(head) if _REQUEST_COUNT.fullmatch(line)), None)
    body = [line for line in head[start:] if not is_decoration(line)]
    counts = sum(bool(_REQUEST_COUNT.fullmatch(line)) for line in body)
    # Any other title right above the numbers says that they are something else.
    above = head[start - 1] if start else ""
    fits_above = is_decoration(above) or key_of(above) in _REQUEST_TITLES
    if start is None or counts <= len(body) / 2 or not fits_above:
        first = next((line for line in head if line), "")
        raise NotATraceError(
            f"{path} starts with {quoted(first)}, in no known format: {_EXPECTED}."
        )

    numbered = islice(enumerate(lines_of(text), start=1), start, None)
    rows = {
        number: line.strip().strip('"')
        for number, line in numbered
        if line.strip() and (is_unknown(line) or not is_decoration(line))
    }
    cells = {"cpu": list(rows.values())}
    table = Table(path, ",", {"cpu": "requests"}, cells, list(rows), [], notes)
    cpu = read_numbers(table, "cpu", options, scale=options.request_cpu_ms / 1000)
    notes.append(
        f"load only: each line is one second's requests, and cpu assumes "
        f"{options.request_cpu_ms:g} ms a request (--request-cpu-ms)"
    )
    time_s = np.arange(cpu.size, dtype=np.float64)
    return Piece(path, "autothrottle", stem(path), True, "", time_s, {"cpu": cpu}, tuple(notes))
