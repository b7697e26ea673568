"""Read a column of numbers, whatever its decimal mark, digit groups and units."""

import re
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import pandas as pd

from evrm_envs.traces.table import NAME_ROLES, NO_SEPARATOR, UNKNOWN, Chunk, Table
from evrm_envs.traces.trace import Floats
from evrm_envs.traces.units import Units, advice_on, unit_size

# Far above any real reading, yet sums and squares of it stay finite.
_LARGEST = 1e20
_SURE_POINT = re.compile(r"\.(?!\d{3}\s*$)|(?<!\d)0\.|\d{4}\.", re.M)
_MARKS = {"point": (".", ","), "comma": (",", ".")}  # the decimal mark and the group mark
# pandas' `thousands` drops a group mark wherever it stands, and would read 0,5 as 5.
_NUMBER = (
    r"^(?P<number>[+-]?(?=[{mark}]?\d)(?:"
    r"[1-9]\d{{0,2}}(?P<gap>[{group}'\u2019 ])(?:\d{{2,3}}(?P=gap))*\d{{3}}(?:[{mark}]\d+)?"
    r"|\d*(?:[{mark}]\d+|\.)?(?:e[+-]?\d+)?"
    r")) ?(?P<unit>[a-z%/]*)$"
)


def read_numbers(chunk: Chunk, role: str, units: Units, scale: float = 1.0) -> Floats:
    """A column in base units. A cell may name one of `units`; a bare one is times `scale`."""
    with np.errstate(over="ignore"):
        values = _read(chunk, role, units, scale)
    negative = values < (-_LARGEST if role == "time" else 0)
    chunk.refuse(role, negative, "is negative: correct it, or empty the cell")
    chunk.refuse(role, values > _LARGEST, "is too large: correct it, or empty the cell")
    return values


def _read(chunk: Chunk, role: str, units: Units, scale: float) -> Floats:
    cells, decimal = chunk.cells[role], chunk.table.options.decimal
    text = "\n".join(cells.tolist())
    # The fast way, for bare numbers whose points are surely decimal.
    if decimal != "comma" and "_" not in text and ("." not in text or _SURE_POINT.search(text)):
        with suppress(ValueError):
            return cells.mask(cells == "").to_numpy(np.float64) * scale

    found = _readings(cells)
    values = found[decimal] if decimal else found["point"].fillna(found["comma"])
    problem = f"is not a number{f' with --decimal {decimal}' if decimal else ''}"
    advice = "correct it, or empty the cell if it is unknown"
    chunk.refuse(role, values.isna() & ~found["unknown"], f"{problem}: {advice}")
    sizes = {unit: unit_size(unit, units) if unit else scale for unit in found["unit"].unique()}
    size = found["unit"].map(sizes).astype(np.float64)
    chunk.refuse(role, size.isna(), f"has a unit that does not fit the column: {advice_on(units)}")
    twofold = (found["point"] - found["comma"]).abs() > 0
    if not decimal and twofold.any():
        values = values.mask(twofold, found[_settle_mark(chunk, role, int(twofold.argmax()))])
    return (values * size).to_numpy(np.float64, copy=True)


def _readings(cells: Iterable[str]) -> pd.DataFrame:
    """Each cell's `unit`, and its value with a decimal `point` and `comma`, or NaN for a misfit."""
    codes, distinct = pd.factorize(pd.Series(cells, dtype=object))
    text = pd.Series(distinct, dtype=object).str.normalize("NFKC").str.strip()
    found = pd.DataFrame({"unit": "", "unknown": text.str.fullmatch(UNKNOWN)})
    for name, (mark, group) in _MARKS.items():
        parts = text.str.extract(_NUMBER.format(mark=mark, group=group), re.I)
        plain = str.maketrans(mark, ".", f"{group}'\u2019 ")
        found[name] = parts["number"].fillna("nan").str.translate(plain).astype(np.float64)
        found["unit"] = parts["unit"].fillna(found["unit"])
    return found.take(codes).reset_index(drop=True)


def _settle_mark(chunk: Chunk, role: str, row: int) -> str:
    """Decide whether 1,234 is about one or about a thousand, from the numbers around it."""
    table, cells = chunk.table, chunk.cells[role]
    if role not in table.decimal_marks:
        table.decimal_marks[role] = _marks_in_use(table, role)
    if len(marks := table.decimal_marks[role]) == 1:
        return min(marks)
    if not marks and table.separator in (",", NO_SEPARATOR) and "," not in "".join(cells):
        table.file.note(f"the point in {table.title(role)} read as a decimal mark (--decimal)")
        return "point"
    digits = re.sub(r"[^\d.]", "", cells.iloc[row].replace(",", "."))
    advice = "name the decimal mark with --decimal point or --decimal comma"
    raise chunk.error(role, row, f"could be {digits} or {digits.replace('.', '')}: {advice}")


def _marks_in_use(table: Table, role: str) -> set[str]:
    """The decimal marks that the column proves, or else the rest of the file."""
    elsewhere: set[str] = set()
    for chunk in table.chunks():
        if marks := _marks_proven(chunk.cells[role]):
            return marks
        others = chunk.cells.drop(columns=[role, *NAME_ROLES], errors="ignore")
        elsewhere = elsewhere or _marks_proven(others.to_numpy().ravel())
    return elsewhere


def _marks_proven(cells: Iterable[str]) -> set[str]:
    # Three points are more likely an IP address than a number.
    marked = [c for c in set(cells) if "," in c or ("." in c and c.count(".") != 3)]
    fits = _readings([half for cell in marked for half in cell.split(" / ")])[list(_MARKS)].notna()
    return {name for name in _MARKS if (fits[name] & ~fits.all(axis=1)).any()}
