"""Read a column of times: seconds, Unix time, spreadsheet serials, or dates."""

import re
from collections.abc import Iterable

import numpy as np

from evrm_envs.traces.dates import read_dates
from evrm_envs.traces.numbers import read_numbers, readings
from evrm_envs.traces.table import Chunk, Table
from evrm_envs.traces.trace import Floats, joined
from evrm_envs.traces.units import SECONDS

_SERIAL_OF_1970 = 25_569
_SERIALS = (32_874, 73_051)  # the years 1990 to 2099
_UNIX_LIMITS = (1e11, 1e14, 1e17)  # as seconds, the first would lie after the year 5000
_PACKED = re.compile(r"20\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(([01]\d|2[0-3])([0-5]\d){1,2})?")


def read_times(table: Table, chunks: Iterable[Chunk], unit_s: float | None, dated: bool) -> Floats:
    """Seconds for each row. `unit_s` is the header's unit; a `dated` format always has dates."""
    first, unit = next(table.column("time")), table.options.time_unit
    if not (unit or unit_s) and all(map(_PACKED.fullmatch, table.column("time"))):
        table.file.note("times read as year, month, day and so on without separators")
        return read_dates(table, chunks)
    if not readings(first)[0] or re.search(r"(?i)\d[tz]$", first):
        return read_dates(table, chunks)
    if unit == "days":
        return _from_serials(joined(_numbers(chunk, 1.0) for chunk in chunks))
    size_s = SECONDS[unit] if unit else unit_s
    values = joined(_numbers(chunk, size_s or 1.0) for chunk in chunks)
    return values if size_s else _from_any_unit(table, values, dated)


def _numbers(chunk: Chunk, size_s: float) -> Floats:
    values = read_numbers(chunk, "time", SECONDS, size_s)
    chunk.refuse("time", np.isnan(values), "is no time: fill it in, or remove the row")
    return values


def _from_any_unit(table: Table, values: Floats, dated: bool) -> Floats:
    if _SERIALS[0] <= values.min() and values.max() <= _SERIALS[1]:
        if dated:
            table.file.note("times read as spreadsheet dates, in UTC")
            return _from_serials(values)
        if (steps := np.diff(np.unique(values))).size and np.median(steps) < 0.5:
            advice = "say which with --time-unit s or --time-unit days"
            raise table.cell_error("time", 0, f"could be seconds or a spreadsheet's date: {advice}")
    if power := int(np.digitize(values.min(), _UNIX_LIMITS)):
        table.file.note(f"times read as Unix {('milli', 'micro', 'nano')[power - 1]}seconds")
        values /= 1000.0**power
    elif values.max() >= _UNIX_LIMITS[0]:
        problem = "is far from the other times: write them all in one unit"
        raise table.cell_error("time", int(values.argmax()), problem)
    return values


def _from_serials(days: Floats) -> Floats:
    time_s = (days - _SERIAL_OF_1970) * 86_400
    whole = np.round(time_s)
    # Six decimals of a day are good to 0.05 s, so this close means whole seconds.
    return whole if np.all(np.abs(time_s - whole) < 0.05) else np.round(time_s, 3)
