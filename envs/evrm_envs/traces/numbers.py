"""Read a column of numbers, whatever its decimal mark, digit groups and units."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from itertools import islice

import numpy as np

from evrm_envs.traces.options import TraceOptions
from evrm_envs.traces.table import NAME_ROLES, Table
from evrm_envs.traces.trace import Floats

Units = Mapping[str, float]

_PREFIXES = {"": 1.0} | {
    prefix + binary: float(base**power)
    for power, prefix in enumerate("kmgt", start=1)
    for binary, base in (("", 1000), ("i", 1024))
}
BYTES: Units = (
    {prefix + "b": size for prefix, size in _PREFIXES.items()}
    | {prefix: size for prefix, size in _PREFIXES.items() if prefix.endswith("i")}
    | {"byte": 1.0, "bytes": 1.0}
)
BYTES_PER_S: Units = {f"{unit}/s": size for unit, size in BYTES.items()} | {
    prefix + bits: size / 8
    for prefix, size in _PREFIXES.items()
    for bits in ("bit", "bit/s", "bits/s", "bps")
}
CORES: Units = dict.fromkeys(("core", "cores", "cpu", "cpus", "vcpu", "vcpus"), 1.0) | {
    "m": 1e-3,
    "millicores": 1e-3,
}
PERCENT: Units = {"%": 0.01}
NO_UNITS: Units = {}

# Far above any real reading, yet sums and squares of it stay finite.
_LARGEST = 1e20
_ENOUGH_PROOF = 1000
_UNKNOWN = re.compile(r"|nan|n/?a|n\.a\.|null|none|[-\u2013\u2014]+|\?|#[a-z/0]+[!?]?", re.I)
_CELL = re.compile(r"([+-]?[.,]?\d(?:[\d.,' ]*\d)?\.?)(e[+-]?\d+)? ?([a-z%/]*)", re.I)
_EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_SURE_POINT = re.compile(r"\.(?!\d{3}\s*$)|(?<!\d)0\.|\d{4}\.", re.M)
_GROUPED = r"[1-9]\d{{0,2}}(?:[{0}' ]\d{{2,3}})*[{0}' ]\d{{3}}"
_SHAPES = {
    mark: re.compile(rf"[+-]?(?:\d*|{_GROUPED.format(group)})(?:[{mark}]\d*)?")
    for mark, group in (".,", ",.")
}
_MARKS = {"point": ".", "comma": ","}


def unit_size(unit: str, units: Units) -> float | None:
    """How many base units `unit` is. Letter case counts only in Mb/s against MB/s."""
    unit = re.sub(r"(?i)(/sec(ond)?|[ _]per[ _]s(ec(ond)?)?)$", "/s", unit.strip())
    unit = re.sub(r"^([KMGT]i?)b/s$", r"\1bit/s", unit)
    unit = re.sub(r"Bps$", "B/s", unit)
    return units.get(unit.lower())


def read_numbers(
    table: Table, role: str, options: TraceOptions, units: Units = NO_UNITS, scale: float = 1.0
) -> Floats:
    """A column in base units. A cell may name one of `units`; a bare one is times `scale`."""
    cells = table.cells[role]
    values = _read_clean(cells) if options.decimal != "comma" else None
    if values is None:
        values = _read_each(table, role, options, units, scale)
    else:
        with np.errstate(over="ignore"):
            values *= scale
    lowest = -_LARGEST if role == "time" else 0.0
    wrong = np.flatnonzero((values < lowest) | (values > _LARGEST))
    if wrong.size:
        fault = "negative" if values[wrong[0]] < 0 else "too large"
        raise table.error(role, int(wrong[0]), f"is {fault}: correct it, or empty the cell")
    return values


def is_number(cell: str) -> bool:
    return bool(_marks_that_fit(cell))


def is_unknown(cell: str) -> bool:
    return bool(_UNKNOWN.fullmatch(cell.strip()))


def _read_clean(cells: list[str]) -> Floats | None:
    """The fast way, for a column that Python reads and whose points are surely decimal."""
    text = "\n".join(cells)
    if "_" in text or ("." in text and not _SURE_POINT.search(text)):
        return None
    try:
        return np.array([float(cell or "nan") for cell in cells])
    except ValueError:
        return None


def _read_each(
    table: Table, role: str, options: TraceOptions, units: Units, scale: float
) -> Floats:
    cells = table.cells[role]
    distinct = dict.fromkeys(cells, np.nan)
    column_mark = _MARKS.get(options.decimal or "")
    for cell in distinct:
        if is_unknown(cell):
            continue
        parts = _parts(cell)
        marks = _marks_that_fit(cell)
        if parts is None or not marks:
            problem = "is not a number: correct it, or empty the cell if it is unknown"
            raise table.error(role, cells.index(cell), problem)
        digits, exponent, unit = parts
        size = unit_size(unit, units) if unit else scale
        if size is None:
            problem = f"has a unit that does not fit the column: {advice_on(units)}"
            raise table.error(role, cells.index(cell), problem)
        if options.decimal and _MARKS[options.decimal] not in marks:
            problem = f"does not fit --decimal {options.decimal}: correct it, or drop the option"
            raise table.error(role, cells.index(cell), problem)
        mark = marks[0]
        if len(marks) > 1 and _EITHER_WAY.fullmatch(digits):
            column_mark = column_mark or _settle_mark(table, role, cell, digits)
            mark = column_mark
        plain = re.sub(rf"[^\d+{mark}-]", "", digits).replace(",", ".")
        distinct[cell] = float(plain + exponent) * size
    return np.array([distinct[cell] for cell in cells])


def advice_on(units: Units) -> str:
    """The fix for a unit that is not among `units`."""
    for unit, advice in (
        ("mib", "use bytes, or a unit such as MiB or GB"),
        ("mib/s", "use bytes a second, or a unit such as MB/s or Mbit"),
        ("cores", "use cores, such as 0.5 for half of one core"),
    ):
        if unit in units:
            return advice
    return "write a bare number"


def _parts(cell: str) -> tuple[str, str, str] | None:
    """The digits with their marks, the exponent and the unit."""
    text = unicodedata.normalize("NFKC", cell).strip()
    match = _CELL.fullmatch(text.replace("\u2212", "-").replace("\u2019", "'"))
    return (match[1], match[2] or "", match[3]) if match and len(text) < 400 else None


def _marks_that_fit(cell: str) -> str:
    """The decimal marks with which the cell is a number: none, one or both."""
    parts = _parts(cell)
    if parts is None:
        return ""
    digits, exponent, _ = parts
    marks = "".join(mark for mark, shape in _SHAPES.items() if shape.fullmatch(digits))
    if exponent and _EITHER_WAY.fullmatch(digits):
        return digits[-4]  # nobody groups the digits before an exponent
    return marks


def _marks_proven(cells: Iterable[str]) -> set[str]:
    marked = dict.fromkeys(cell for cell in cells if "." in cell or "," in cell)
    telling = (marks for cell in marked if len(marks := _marks_that_fit(cell)) == 1)
    return set(islice(telling, _ENOUGH_PROOF))


def _settle_mark(table: Table, role: str, cell: str, digits: str) -> str:
    """Decide whether 1,234 is about one or about a thousand, from the numbers around it."""
    proven = _marks_proven(table.cells[role])
    if not proven:
        for other, cells in table.cells.items():
            if other not in NAME_ROLES:
                proven |= _marks_proven(cells)
        # Three points are more likely an IP address than a number.
        proven |= _marks_proven(other for other in table.other_cells if other.count(".") != 3)
    if len(proven) == 1:
        return proven.pop()
    if not proven and table.separator == "," and "," not in "".join(table.cells[role]):
        table.notes.append(f"the point in {table.titles[role]} read as a decimal mark (--decimal)")
        return "."
    raise table.error(
        role,
        table.cells[role].index(cell),
        f"could be {digits.replace(',', '.')} or {re.sub('[.,]', '', digits)}: "
        "name the decimal mark with --decimal point or --decimal comma",
    )
