"""Read a column of times: seconds, Unix time, spreadsheet serials, dates or clock times."""

import re
from collections.abc import Callable
from functools import cache

import numpy as np

from evrm_envs.traces.dates import HOUR, YEAR_LAST, date_text, respelled, settle_order, unix_s
from evrm_envs.traces.numbers import read_numbers
from evrm_envs.traces.options import DateOrder
from evrm_envs.traces.table import UNKNOWN, Chunk, Table
from evrm_envs.traces.trace import Floats
from evrm_envs.traces.units import SECONDS

TimeReader = Callable[[Chunk], Floats]

_DAY_S = 86_400
_SERIAL_OF_1970 = 25_569
_SERIALS = (32_874, 73_051)  # the years 1990 to 2099
_UNIX_LIMITS = (1e11, 1e14, 1e17)  # as seconds, the first would lie after the year 5000
_NUMERIC = r"(?i)(?!(\d\d?|\d{4})[. ]+\d\d?[. ]+\d)[+-]?[\d.,'\u2019\s]+(e[+-]?\d+)?[a-z]*$"
_PACKED = r"20\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(([01]\d|2[0-3])([0-5]\d){1,2})?"


def time_reader(first: Chunk, unit_s: float | None, dated: bool) -> TimeReader:
    """How to get seconds from each chunk of a table, judged by the first.

    `unit_s` is the header's unit; a `dated` format always has dates.
    """
    table, cells = first.table, first.cells["time"].str.strip()
    unit = table.options.time_unit
    if not (unit or unit_s) and cells.str.fullmatch(_PACKED).all():
        table.file.note("times read as year, month, day and so on without separators")
    elif re.match(HOUR, cells.iloc[0]) and "date" not in table.roles:
        return _clock_reader(table)
    elif re.match(_NUMERIC, cells.iloc[0]):
        if unit == "days":
            return _from_serials
        size_s = SECONDS[unit] if unit else unit_s
        return (lambda chunk: _from_numbers(chunk, size_s)) if size_s else _guess_unit(first, dated)
    order = cache(lambda: table.options.date_order or settle_order(table))
    return lambda chunk: _from_dates(chunk, order)


def _known(chunk: Chunk, time_s: Floats) -> Floats:
    if np.isnan(time_s).any():
        row = int(np.isnan(time_s).argmax())
        problem = "is not a time: write seconds, or a date such as 2025-01-31T14:00:00Z"
        if UNKNOWN.fullmatch(chunk.cells["time"].iloc[row].strip()):
            problem = "is no time: fill it in, or remove the row"
        raise chunk.error("time", row, problem)
    return time_s


def _from_numbers(chunk: Chunk, size_s: float = 1.0) -> Floats:
    return _known(chunk, read_numbers(chunk, "time", SECONDS, size_s))


def _guess_unit(first: Chunk, dated: bool) -> TimeReader:
    values = _from_numbers(first)
    if _SERIALS[0] <= values.min() and values.max() <= _SERIALS[1]:
        if dated:
            first.table.file.note("times read as spreadsheet dates, in UTC")
            return _from_serials
        if (steps := np.diff(np.unique(values))).size and np.median(steps) < 0.5:
            advice = "say which with --time-unit s or --time-unit days"
            raise first.error("time", 0, f"could be seconds or a spreadsheet's date: {advice}")
    if power := int(np.digitize(values.min(), _UNIX_LIMITS)):
        first.table.file.note(f"times read as Unix {('milli', 'micro', 'nano')[power - 1]}seconds")

    def from_unix(chunk: Chunk) -> Floats:
        values = _from_numbers(chunk)
        stray = np.digitize(values, _UNIX_LIMITS) != power
        chunk.refuse("time", stray, "is far from the other times: write them all in one unit")
        return values / 1000.0**power

    return from_unix


def _from_serials(chunk: Chunk) -> Floats:
    time_s = (_from_numbers(chunk) - _SERIAL_OF_1970) * _DAY_S
    whole = np.round(time_s)
    # Six decimals of a day are good to 0.05 s, so this close means whole seconds.
    return whole if np.all(np.abs(time_s - whole) < 0.05) else np.round(time_s, 3)


def _clock_reader(table: Table) -> TimeReader:
    table.file.note("times have no date, so a jump of over 12 hours is a change of day")
    last_s = np.empty(0)

    def from_clock(chunk: Chunk) -> Floats:
        nonlocal last_s
        text = date_text(chunk)
        dated = text.str.replace(HOUR, lambda h: str(np.datetime64(int(h[0]), "h")), regex=True)
        clock_s = _known(chunk, unix_s(respelled(dated.where(dated != text, ""))))
        time_s = np.unwrap(np.append(last_s, clock_s), period=_DAY_S)[last_s.size :]
        last_s = time_s[-1:]
        return np.where(clock_s > _DAY_S, clock_s, time_s)  # a stopwatch counts past 24 hours

    return from_clock


def _from_dates(chunk: Chunk, order: Callable[[], DateOrder]) -> Floats:
    text = respelled(date_text(chunk))
    year_last = text.str.match(YEAR_LAST).to_numpy(bool)
    time_s = unix_s(text, order()) if year_last.any() else unix_s(text)
    if np.isnan(time_s).any() and year_last[row := int(np.isnan(time_s).argmax())]:
        problem = f"is not a date when read {order()}: correct it, or set --date-order"
        raise chunk.error("time", row, problem)
    if not text.str.contains(r"Z|[T:].*[+-]").all():
        chunk.table.file.note("times without a zone read as UTC")
    return _known(chunk, time_s)
