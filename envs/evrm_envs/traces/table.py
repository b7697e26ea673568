"""Find the table in a text, and cut it into columns of strings."""

import csv
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from evrm.core.errors import EvrmError

HEADER_SEARCH_LINES = 100
SEPARATORS = (",", ";", "\t", "|", " ")
# The roles of columns that can name the instance, best first.
NAME_ROLES = ("instance", "name", "pod", "vm", "container")

_SAMPLE_ROWS = 200
_LONGEST_HEADER = 20_000
_DIGIT = re.compile(r"\d")
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_DECORATION = re.compile(r"\s*(#|```|~~~|\x1a)|[\s|:+=-]*$")
_SUMMARY = re.compile(r"\s*((grand |sub)?totals?|sum|summe|gesamt|average|mean|max|min)\W*$", re.I)


def key_of(title: str) -> str:
    """A column title without letter case, spaces and punctuation."""
    return re.sub(r"[^\w%]|_", "", unicodedata.normalize("NFKC", title).casefold())


def quoted(value: str) -> str:
    """A cell, short and printable enough for a one-line message."""
    value = value.strip()
    return repr(value if len(value) <= 40 else value[:37] + "...")


def lines_of(text: str) -> Iterator[str]:
    return (match[0] for match in _LINE.finditer(text))


def is_decoration(line: str) -> bool:
    """Whether a line is empty, a comment, a code fence or a ruler."""
    return bool(_DECORATION.match(line))


@dataclass(frozen=True)
class Header:
    titles: list[str]
    separator: str
    lines_before_body: int


@dataclass(frozen=True)
class Table:
    """The wanted columns of one file, by the role that they play in its format."""

    path: Path
    separator: str
    titles: dict[str, str]
    cells: dict[str, list[str]]
    line_numbers: list[int]
    other_cells: list[str]
    """A sample of the unwanted columns, which can show how the file writes numbers."""
    notes: list[str]

    def error(self, role: str, row: int, problem: str) -> EvrmError:
        return EvrmError(
            f"{self.path} line {self.line_numbers[row]}: {quoted(self.cells[role][row])} in "
            f"column {quoted(self.titles[role])} {problem}."
        )


def candidate_headers(text: str) -> Iterator[Header]:
    """Every way to read one of the first lines as a header, from the top."""
    lines = list(islice(lines_of(text), HEADER_SEARCH_LINES + 1))
    for number, line in enumerate(lines[:HEADER_SEARCH_LINES], start=1):
        for separator in sorted(SEPARATORS, key=lambda s: (s == " ", -line.count(s))):
            titles = _split(line, separator)
            below = _split(lines[number], separator) if number < len(lines) else []
            if len(titles) > 1 and len(below) == len(titles) and _are_units(below):
                yield Header(list(map(_with_unit, titles, below)), separator, number + 1)
            yield Header(titles, separator, number)


def _split(line: str, separator: str) -> list[str]:
    if len(line) > _LONGEST_HEADER:
        return []
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]


def _are_units(cells: list[str]) -> bool:
    text = "".join(cells)
    return bool(re.search(r"[^\W_]|%", text)) and not _DIGIT.search(text)


def _with_unit(title: str, unit: str) -> str:
    unit = unit.strip("[]()- ")
    return f"{title} [{unit}]" if unit and not title.endswith(("]", ")")) else title


def read_table(
    path: Path,
    text: str,
    header: Header,
    columns: dict[str, int],
    notes: list[str],
    *,
    may_be_torn: bool = False,
) -> Table:
    """Collect `columns` (role to position; `time` is one of them) from the rows under `header`.

    A row of the wrong width is an error, unless it is the cut end of the file or the file
    `may_be_torn` by crashes of its writer.
    """
    cells: dict[str, list[str]] = {role: [] for role in columns}
    collectors: list[tuple[Callable[[str], None], int]] = [
        (cells[role].append, position) for role, position in columns.items()
    ]
    others = [i for i in range(len(header.titles)) if i not in columns.values()]
    width, time_at = len(header.titles), columns["time"]
    least_width = max(i for i, title in enumerate(header.titles) if title) + 1
    open_line = 0 if text.endswith("\n") else text.count("\n") + 1
    line_numbers: list[int] = []
    other_cells: list[str] = []

    for line, row in _rows(path, text, header):
        if len(row) != width or not row[time_at][:1].isdigit() or line == open_line:
            if _is_filler(row, header, time_at):
                continue
            if _is_summary(row, time_at):
                notes.append(f"dropped the summary row on line {line}")
                continue
            misfit = len(row) < least_width or any(cell.strip() for cell in row[width:])
            misfit |= may_be_torn and len(row) != width
            cut = line == open_line and len(row) < least_width
            if line == open_line and may_be_torn and not misfit:
                # Every cell but the last is closed by a separator, and so is whole.
                cut = len(row) - 1 in (time_at, columns.get("instance"))
                row[-1] = ""
            if cut or (misfit and may_be_torn):
                notes.append(f"dropped line {line} of {path.name}, which was cut short")
                continue
            if misfit:
                raise EvrmError(
                    f"{path} line {line}: {quoted(header.separator.join(row))} has {len(row)} "
                    f"cells under {width} column names: give it one cell a column, and put "
                    f"quotes around values that hold {header.separator!r}."
                )
        for append, position in collectors:
            append(row[position])
        line_numbers.append(line)
        if len(line_numbers) <= _SAMPLE_ROWS:
            other_cells += (row[i] for i in others if i < len(row))

    titles = {role: header.titles[position] for role, position in columns.items()}
    return Table(path, header.separator, titles, cells, line_numbers, other_cells, notes)


def _rows(path: Path, text: str, header: Header) -> Iterator[tuple[int, list[str]]]:
    body = islice(lines_of(text), header.lines_before_body, None)
    reader = csv.reader(body, delimiter=header.separator, skipinitialspace=True)
    line = header.lines_before_body + 1
    try:
        for row in reader:
            last = header.lines_before_body + reader.line_num
            # An open quote swallows the rows below it, and they would go missing unnoticed.
            if last > line and any(_holds_rows(cell, header) for cell in row):
                raise csv.Error
            yield line, row
            line = last + 1
    except csv.Error as error:
        raise EvrmError(
            f"{path} line {line}: a cell does not end: close its quote, or remove the line."
        ) from error


def _holds_rows(cell: str, header: Header) -> bool:
    below = cell.split("\n")[1:]
    return any(line.count(header.separator) >= len(header.titles) - 1 for line in below)


def _is_filler(row: Sequence[str], header: Header, time_at: int) -> bool:
    """Whether a row is empty, decoration, or the header again, as in joined files."""
    time = row[time_at] if time_at < len(row) else ""
    if len(row) == len(header.titles) and time_at > 0 and _DIGIT.search(time):
        return False  # a sample, even if its instance is called "#1"
    if time.startswith("##") and len(row) > 1:
        return False  # a spreadsheet's too narrow date column, which deserves an error
    repeats_header = bool(time.strip()) and key_of(time) == key_of(header.titles[time_at])
    return repeats_header or is_decoration("".join(row))


def _is_summary(row: Sequence[str], time_at: int) -> bool:
    has_time = time_at < len(row) and _DIGIT.search(row[time_at])
    return not has_time and any(_SUMMARY.match(cell) for cell in row)
