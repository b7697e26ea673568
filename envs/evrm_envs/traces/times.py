"""Read a column of times: seconds, Unix time, spreadsheet serials, dates or clock times."""

import re
from calendar import month_abbr
from collections.abc import Callable
from functools import cache

import numpy as np
import pandas as pd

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
_NUMERIC = r"[+-]?[\d.,'\u2019\s]+([eE][+-]?\d+)?([a-su-y][a-z]*)?$"
_SPACED_DATE = r"(\d\d?|\d{4})[. ]+\d\d?[. ]+\d"
_PACKED = r"20\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(([01]\d|2[0-3])([0-5]\d){1,2})?"
_HOUR = r"^\d{1,5}(?=:\d\d)"
_YEAR_LAST = r"^(\d\d?)([-/. ]+)(\d\d?)[-/., ]+(\d{4})(?!\d)[,_]?"
_RESPELLINGS = {
    r"^(MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*[.,]? | M=[+-][\d.]+$": "",  # M= is Go's monotonic clock
    r"(UTC|GMT)(?=[+-]\d)|(?<=[+-]\d{4}) [A-Z]{3,5}\b": "",  # pandas reads GMT+1 as -01:00
    r"^((?:\d\d?[-/. ]+\w+|[A-Z]+[-/. ]+\d\d?)[-/., ]+)(\d\d)(?![\d:])": r"\g<1>20\2",
    r"(?<=[AP])\.M\.?": "M",
    r"^(\d{8})(\d{4,6})$": r"\1T\2",
}
# pandas makes up what a date lacks, so it gets only those with a year, a month and a day.
_WHOLE_DATE = (
    r"\d{4}([-/. ]+\w+[-/. ]+\d|\d{4}(T|$))"
    r"|(\d\d?\w*[-/. ]+[A-Z]{3}|[A-Z]{3,}[-/. ]+\d\d?(?!\d)).*(?<![\d+])(19|20)\d\d(?!\d)"
)


def time_reader(first: Chunk, unit_s: float | None, dated: bool) -> TimeReader:
    """How to get seconds from each chunk of a table, judged by the first.

    `unit_s` is the header's unit; a `dated` format always has dates.
    """
    table, cells = first.table, first.cells["time"].str.strip()
    unit = table.options.time_unit
    if not (unit or unit_s) and cells.str.fullmatch(_PACKED).all():
        table.file.note("times read as year, month, day and so on without separators")
    elif re.match(_HOUR, cells.iloc[0]) and "date" not in table.roles:
        return _clock_reader(table)
    elif re.match(_NUMERIC, cells.iloc[0]) and not re.match(_SPACED_DATE, cells.iloc[0]):
        if unit == "days":
            return _from_serials
        size_s = SECONDS[unit] if unit else unit_s
        return (lambda chunk: _from_numbers(chunk, size_s)) if size_s else _guess_unit(first, dated)
    order = cache(lambda: table.options.date_order or _settle_order(table))
    return lambda chunk: _from_dates(chunk, order)


def _known(chunk: Chunk, time_s: Floats) -> Floats:
    if np.isnan(time_s).any():
        unknown = chunk.cells["time"].str.strip().str.fullmatch(UNKNOWN)
        chunk.refuse("time", unknown, "is no time: fill it in, or remove the row")
        problem = "is not a time: write seconds, or a date such as 2025-01-31T14:00:00Z"
        chunk.refuse("time", np.isnan(time_s), problem)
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
        text = _respelled(chunk)
        dated = text.str.replace(_HOUR, lambda h: str(np.datetime64(int(h[0]), "h")), regex=True)
        clock_s = _known(chunk, _unix_s(dated.where(dated != text, "")))
        time_s = np.unwrap(np.append(last_s, clock_s), period=_DAY_S)[last_s.size :]
        last_s = time_s[-1:]
        return np.where(clock_s > _DAY_S, clock_s, time_s)  # a stopwatch counts past 24 hours

    return from_clock


def _from_dates(chunk: Chunk, order: Callable[[], DateOrder]) -> Floats:
    text = _respelled(chunk)
    if not text.str.contains(r"(?::\d\d|T\d{4}).*(?:Z|UTC|GMT|[+-]\d)").all():
        chunk.table.file.note("times without a zone read as UTC")
    if not (swappable := text.str.match(_YEAR_LAST)).any():
        return _known(chunk, _unix_s(text))
    # pandas takes an order as a mere hint and swaps where that fits, so it gets the year first.
    year_first = r"\4-\3-\1" if order() == "day-first" else r"\4-\1-\3"
    time_s = _unix_s(text.str.replace(_YEAR_LAST, year_first, regex=True))
    problem = f"is not a date when read {order()}: correct it, or set --date-order"
    chunk.refuse("time", np.isnan(time_s) & swappable, problem)
    return _known(chunk, time_s)


def _respelled(chunk: Chunk) -> "pd.Series[str]":
    text = chunk.cells["time"].str.strip()
    if "date" in chunk.cells:
        text = text.mask(text.str.match(_HOUR), chunk.cells["date"].str.strip() + " " + text)
    text = text.str.normalize("NFKC").str.upper()
    for pattern, replacement in _RESPELLINGS.items():
        text = text.str.replace(pattern, replacement, regex=True)
    return text


def _settle_order(table: Table) -> DateOrder:
    doubt = note = None
    for chunk in table.chunks():
        parts = _respelled(chunk).str.extract(_YEAR_LAST)
        first, second = (parts[group].fillna(0).to_numpy(int) for group in (0, 2))
        if (telling := np.maximum(first, second) > 12).any():
            return "day-first" if first[telling][0] > 12 else "month-first"
        with_points = parts[1].fillna("").str.contains(".", regex=False)
        if (with_points & (first != second)).any():
            note = "dates with points read as day.month.year"
        if not doubt and (twofold := ~with_points & (first != second)).any():
            a, b = first[row := int(twofold.argmax())], second[row]
            advice = "say which with --date-order day-first or --date-order month-first"
            problem = f"could be {a} {month_abbr[b]} or {b} {month_abbr[a]}: {advice}"
            doubt = chunk.error("time", row, problem)
    if doubt:
        raise doubt
    if note:
        table.file.note(note)
    return "day-first"


def _unix_s(text: "pd.Series[str]") -> Floats:
    """NaN where the text is no date."""
    time_s, whole_date = np.full(len(text), np.nan), text.str.match(_WHOLE_DATE).to_numpy(bool)
    # The last takes nearly anything, and is by far the slowest.
    for form in ("ISO8601", "%Y-%m-%d %I:%M:%S %p", "mixed"):
        left = whole_date & np.isnan(time_s)
        times = pd.to_datetime(text[left], format=form, utc=True, errors="coerce")
        since = times.dt.tz_localize(None).to_numpy() - np.datetime64(0, "s")
        # A float cannot hold nanoseconds since 1970, so the fraction is added on its own.
        whole, second = since.astype("m8[s]"), np.timedelta64(1, "s")
        time_s[left] = whole / second + (since - whole) / second
    return time_s
