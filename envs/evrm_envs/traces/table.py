"""Read the rows under a header with pandas, a chunk at a time, as columns of strings."""

import io
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from evrm.core.errors import EvrmError
from evrm_envs.traces.files import TextFile
from evrm_envs.traces.options import TraceOptions

# The roles of columns that can name the instance, best first.
NAME_ROLES = ("instance", "name", "pod", "vm", "container")
NO_SEPARATOR = "\x1f"  # for a single column: pandas needs one, and no trace holds this
UNKNOWN = re.compile(r"|nan|n/?a|n\.a\.|null|none|[-\u2013\u2014]+|\?|#[a-z/0]+[!?]?", re.I)
DECORATION = re.compile(r"\s*(#|```|~~~|\x1a)|[\s|:+=-]*$")

# A cell takes some 60 bytes as a string, so only this much of a file is held as cells at once.
CHUNK_CHARS = 2**20
# A row's last cell, after a line with a line end and after one without.
_END, _OPEN_END = "\x03", "\x04"
_SPARE_CELLS = 6  # for that cell, and for separators that trail a row
_SUMMARY = re.compile(r"\s*((grand |sub)?totals?|sum|summe|gesamt|average|mean|max|min)\W*$", re.I)


def key_of(title: str) -> str:
    """A column title without letter case, spaces and punctuation."""
    return re.sub(r"[^\w%]|_", "", unicodedata.normalize("NFKC", title).casefold())


def quoted(value: str) -> str:
    """A cell, short and printable enough for a one-line message."""
    value = value.strip()
    return repr(value if len(value) <= 40 else value[:37] + "...")


@dataclass(frozen=True)
class Chunk:
    """Some rows of a table."""

    table: "Table"
    cells: pd.DataFrame
    """Indexed by line number. A column is named after its role, or else its position."""

    def present(self, roles: Iterable[str]) -> list[str]:
        return [role for role in roles if role in self.cells]

    def error(self, role: str, row: int, problem: str) -> EvrmError:
        cell, title = quoted(self.cells[role].iloc[row]), quoted(self.table.title(role))
        return self.table.error(self.cells.index[row], f"{cell} in column {title} {problem}")

    def refuse(self, role: str, wrong: ArrayLike, problem: str) -> None:
        """Stop at the first `wrong` row, if there is one."""
        if np.any(wrong):
            raise self.error(role, int(np.argmax(wrong)), problem)


class _Stream(io.TextIOBase):
    """Lines, as a file for pandas."""

    def __init__(self, lines: Iterator[str]) -> None:
        self._lines = lines

    def read(self, size: int | None = -1) -> str:
        return "".join(islice(self._lines, 100))


@dataclass(frozen=True)
class Table:
    file: TextFile
    options: TraceOptions
    titles: list[str]
    roles: list[str | None]
    """The part that each column plays in the file's format."""
    separator: str
    header_line: int
    may_be_torn: bool = False
    """Whether crashes of its writer can leave rows of the wrong width, which are then dropped."""
    decimal_marks: dict[str, set[str]] = field(default_factory=dict)
    """By role, the marks that a search of the file has found in use."""

    def title(self, role: str) -> str:
        return self.titles[self.roles.index(role)]

    def error(self, line: int, problem: str) -> EvrmError:
        return EvrmError(f"{self.file.path} line {line}: {problem}.")

    def chunks(self) -> Iterator[Chunk]:
        """The samples from the top, without empty rows, comments, repeated headers and totals."""
        width = len(self.titles)
        names = [role or position for position, role in enumerate(self.roles)]
        time_at = self.roles.index("time") if "time" in self.roles else 0
        for frame in pd.read_csv(
            _Stream(self._marked_lines()),
            sep=self.separator,
            usecols=range(1 + width + _SPARE_CELLS),
            index_col=False,
            dtype=object,
            na_filter=False,
            skipinitialspace=True,
            chunksize=1 + CHUNK_CHARS // (max(map(len, self.file.head)) + width + _SPARE_CELLS),
        ):
            cells = frame.to_numpy(copy=True)
            lines, rows = cells[:, 0].astype(int), cells[:, 1:]
            if "\n" in "".join(rows.flat):
                self._unmark_long_cells(rows, lines)
            # Most rows have the right width and a time that starts with a digit.
            keep = (rows[:, width] == _END) & np.strings.isdigit(rows[:, time_at].astype("U1"))
            for at in np.flatnonzero(~keep):
                keep[at] = self._is_sample(rows[at], lines[at], time_at)
            if keep.any():
                yield Chunk(self, pd.DataFrame(rows[keep, :width], lines[keep], names, object))

    def _marked_lines(self) -> Iterator[str]:
        """Each line between its number and an end mark: pandas counts neither lines nor cells."""
        gap, width = self.separator, len(self.titles)
        yield gap.join(map(str, range(1 + width + _SPARE_CELLS))) + "\n"
        for number, line in islice(enumerate(self.file.lines(), 1), self.header_line, None):
            if line.endswith("\n"):
                yield f"{number}{gap}{line[:-1]}{gap}{_END}\n"
            else:
                quote = '"' if self.may_be_torn and line.count('"') % 2 else ""
                yield f"{number}{gap}{line}{quote}{gap}{_OPEN_END}\n"
        yield f'0{f"{gap}#" * width}"{gap}{_END}\n'  # a comment that closes any open quote

    def _unmark_long_cells(self, rows: NDArray[np.object_], lines: NDArray[np.int_]) -> None:
        gap = re.escape(self.separator)
        for (at, column), cell in np.ndenumerate(rows):
            if "\n" in cell:
                rows[at, column] = cell = re.sub(rf"{gap}[{_END}{_OPEN_END}]\n\d+{gap}", "\n", cell)
                # An open quote swallows the rows below it, and they would go missing unnoticed.
                widths = [below.count(self.separator) + 1 for below in cell.split("\n")[1:]]
                if max(widths) >= len(self.titles):
                    problem = "a cell does not end: close its quote, or remove the line"
                    raise self.error(int(lines[at]), problem)

    def _is_sample(self, cells: NDArray[np.object_], line: int, time_at: int) -> bool:
        """Judge an unusual row. The wrong width is an error, but for a line that was cut short."""
        row, width, is_open = list(cells), len(self.titles), _OPEN_END in cells
        end = _OPEN_END if is_open else _END
        row = row[: row.index(end)] if end in row else [*row, "..."]
        time = row[time_at].strip() if time_at < len(row) else ""
        if not re.search(r"\d", time) and any(map(_SUMMARY.match, row)):
            self.file.note(f"dropped the summary row on line {line}")
            return False
        if self._is_filler(row, time, time_at):
            return False
        short = any(self.titles[len(row) :])
        if (short and is_open) or (self.may_be_torn and len(row) != width):
            self.file.note(f"dropped line {line} of {self.file.path.name}, which was cut short")
            return False
        if short or "".join(row[width:]).strip():
            raise self.error(
                line,
                f"{quoted(self.separator.join(row))} has {len(row)} cells under {width} column "
                f"names: give it one cell a column, and put quotes around values that hold "
                f"{self.separator!r}",
            )
        if self.may_be_torn and is_open:
            cells[width - 1] = ""  # only the cells that a separator closes are surely whole
        return True

    def _is_filler(self, row: list[str], time: str, time_at: int) -> bool:
        """Whether a row is empty, decoration, or the header again, as in joined files."""
        if len(row) == len(self.titles) and time_at > 0 and re.search(r"\d", time):
            return False  # a sample, even if its instance is called "#1"
        if time.startswith("##") and len(row) > 1:
            return False  # a spreadsheet's too narrow date column, which deserves an error
        if "time" not in self.roles and time and UNKNOWN.fullmatch(time):
            return False  # each line is a second, so an unknown one keeps its place
        return key_of(time) == key_of(self.titles[time_at]) or bool(DECORATION.match("".join(row)))
