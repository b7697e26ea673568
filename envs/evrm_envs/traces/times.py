"""Read a column of times: seconds, Unix time, spreadsheet serials, dates or clock times."""

import re
import unicodedata
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np

from evrm_envs.traces.numbers import Units, is_number, is_unknown, read_numbers
from evrm_envs.traces.options import DateOrder, TraceOptions
from evrm_envs.traces.table import Table
from evrm_envs.traces.trace import Floats

DAY_S = 86_400
SECONDS: Units = {
    name: size
    for names, size in (
        ("s sec second seconds", 1.0),
        ("ms milliseconds", 1e-3),
        ("us microseconds", 1e-6),
        ("ns nanoseconds", 1e-9),
        ("min minutes", 60.0),
        ("h hours", 3600.0),
    )
    for name in names.split()
}

_SERIAL_OF_1970 = 25_569
_SERIALS = (32_874, 73_051)  # the years 1990 to 2099
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*[.,]? ")
_CLOCK = re.compile(
    r"(?<![\d+])(?P<hour>\d{1,2}):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?"
    r"(?: ?(?P<half>[ap])\.?m\b\.?)?"
    r"(?: ?(?P<utc>z|utc|gmt)(?![a-z]))?"
    r"(?: ?(?P<sign>[+-])(?P<zone_h>[01]?\d):?(?P<zone_min>[0-5]\d)?(?!\d)(?: [a-z]{2,5}\b)?)?"
    r"(?: m=[+-][\d.]+)?"  # Go prints its monotonic clock too
)
_YEAR_FIRST = re.compile(r"(\d{4})[-/. ]+(\d{1,2}|[a-z]+)[-/. ]+(\d{1,2})")
_YEAR_LAST = re.compile(r"(\d{1,2}|[a-z]+)([-/., ]+)(\d{1,2}|[a-z]+)[-/., ]+(\d{4}|\d\d)")
_PACKED = re.compile(
    r"(20\d\d)(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(?:([01]\d|2[0-3])([0-5]\d)([0-5]\d)?)?"
)
_NOT_A_TIME = "is not a time: write seconds, or a date such as 2025-01-31T14:00:00Z"


def read_times(table: Table, options: TraceOptions, unit_s: float | None, *, dated: bool) -> Floats:
    """Seconds for each row. `unit_s` is the header's unit; a `dated` format always has dates."""
    cells = table.cells["time"]
    if "date" in table.cells and re.match(r"\s*\d\d?:", cells[0]):
        both = [" ".join(pair) for pair in zip(table.cells["date"], cells, strict=True)]
        time_s = _from_text(replace(table, cells={"time": both}), options)
    elif not (options.time_unit or unit_s) and all(map(_PACKED.fullmatch, cells)):
        table.notes.append("times read as year, month, day and so on without separators")
        spelled = [_PACKED.sub(_unpack, cell) for cell in cells]
        time_s = _from_text(replace(table, cells={"time": spelled}), options)
    elif is_number(cells[0]) and not re.search(r"(?i)\d[tz]$", cells[0]):
        time_s = _from_numbers(table, options, unit_s, dated=dated)
    else:
        time_s = _from_text(table, options)
    missing = np.flatnonzero(np.isnan(time_s))
    if missing.size:
        raise table.error("time", int(missing[0]), "is no time: fill it in, or remove the row")
    return time_s


def _unpack(stamp: re.Match[str]) -> str:
    return "{}-{}-{} {}:{}:{}".format(*stamp.groups("00"))


def _from_numbers(
    table: Table, options: TraceOptions, unit_s: float | None, *, dated: bool
) -> Floats:
    if options.time_unit == "days":
        return _from_serials(read_numbers(table, "time", options))
    if options.time_unit:
        unit_s = SECONDS[options.time_unit]
    values = read_numbers(table, "time", options, SECONDS, unit_s or 1.0)
    if unit_s or np.isnan(values).any():
        return values
    if _SERIALS[0] <= values.min() and values.max() <= _SERIALS[1]:
        if dated:
            table.notes.append("times read as spreadsheet dates, in UTC")
            return _from_serials(values)
        steps = np.diff(np.unique(values))
        if steps.size and np.median(steps) < 0.5:
            raise table.error(
                "time",
                0,
                "could be seconds or a spreadsheet's date: say which with --time-unit s or "
                "--time-unit days",
            )
    # As seconds, these would lie after the year 5000.
    for least, per_s, unit in ((1e17, 1e9, "nano"), (1e14, 1e6, "micro"), (1e11, 1e3, "milli")):
        if values.min() >= least:
            table.notes.append(f"times read as Unix {unit}seconds")
            return values / per_s
    if values.max() >= 1e11:
        problem = "is far from the other times: write them all in one unit"
        raise table.error("time", int(values.argmax()), problem)
    return values


def _from_serials(days: Floats) -> Floats:
    time_s = (days - _SERIAL_OF_1970) * DAY_S
    whole = np.round(time_s)
    # Six decimals of a day are good to 0.05 s, so this close means whole seconds.
    return whole if np.all(np.abs(time_s - whole) < 0.05) else np.round(time_s, 3)


def _from_text(table: Table, options: TraceOptions) -> Floats:
    cells = table.cells["time"]
    parts: dict[str, tuple[str, float, bool]] = {}
    for cell in dict.fromkeys(cells):
        try:
            parts[cell] = ("", np.nan, True) if is_unknown(cell) else _split_clock(cell)
        except ValueError:
            raise table.error("time", cells.index(cell), _NOT_A_TIME) from None
    # Each date once, with the first cell that has it.
    dates = {date: cell for cell, (date, _, _) in reversed(parts.items()) if not is_unknown(cell)}
    if set(dates) == {""}:
        table.notes.append("times have no date, so a jump of over 12 hours is a change of day")
        clock_s = np.array([parts[cell][1] for cell in cells])
        return np.unwrap(clock_s, period=DAY_S) if np.ptp(clock_s) <= DAY_S else clock_s

    dates = dict(reversed(dates.items()))
    order = options.date_order or _settle_order(table, dates)
    midnights = {}
    for date, cell in dates.items():
        try:
            midnights[date] = _midnight_s(date, order)
        except ValueError:
            swappable = _day_and_month(date) is not None
            problem = f"is not a date when read {order}: correct it, or set --date-order"
            raise table.error(
                "time", cells.index(cell), problem if swappable else _NOT_A_TIME
            ) from None
    if not all(zoned for _, _, zoned in parts.values()):
        table.notes.append("times without a zone read as UTC")
    seconds = {cell: midnights.get(date, np.nan) + s for cell, (date, s, _) in parts.items()}
    return np.array([seconds[cell] for cell in cells])


def _split_clock(cell: str) -> tuple[str, float, bool]:
    """The date's text, the seconds from its midnight in UTC, and whether a zone was given."""
    text = " ".join(unicodedata.normalize("NFKC", cell).lower().split())
    if re.fullmatch(r"\d{8}t[\d.z+-]+", text):
        text = datetime.fromisoformat(text.upper()).isoformat().lower()
    text = _WEEKDAY.sub("", text)
    clock = _CLOCK.search(text)
    if clock is None:
        return text, 0.0, False
    date = f"{text[: clock.start()].removesuffix(' at ')} {text[clock.end() :]}".strip(" ,_")
    hour, minute = int(clock["hour"]), int(clock["minute"])
    second = float((clock["second"] or "0").replace(",", "."))
    if (date and hour > 24) or minute > 59 or second >= 61 or (clock["half"] and hour > 12):
        raise ValueError(cell)
    if clock["half"]:
        hour = hour % 12 + 12 * (clock["half"] == "p")
    zone_s = int(clock["zone_h"] or 0) * 3600 + int(clock["zone_min"] or 0) * 60
    seconds = hour * 3600 + minute * 60 + second + (zone_s if clock["sign"] == "-" else -zone_s)
    return (
        re.sub(r"(?<=\d)(t$|st|nd|rd|th)", "", date),
        seconds,
        bool(clock["utc"] or clock["sign"]),
    )


def _day_and_month(date: str) -> tuple[int, int] | None:
    """The two leading numbers of a date such as 01/02/2025, in the order written."""
    match = _YEAR_LAST.fullmatch(date)
    if match and match[1].isdigit() and match[3].isdigit():
        return int(match[1]), int(match[3])
    return None


def _settle_order(table: Table, dates: dict[str, str]) -> DateOrder:
    pairs = {date: pair for date in dates if (pair := _day_and_month(date))}
    for first, second in pairs.values():
        if max(first, second) > 12:
            return "day-first" if first > 12 else "month-first"
    for date, (first, second) in pairs.items():
        if first == second:
            continue
        if "." in date:
            table.notes.append("dates with points read as day.month.year")
            break
        raise table.error(
            "time",
            table.cells["time"].index(dates[date]),
            f"could be {first} {_MONTHS[second - 1].title()} or {second} "
            f"{_MONTHS[first - 1].title()}: say which with --date-order day-first or "
            "--date-order month-first",
        )
    return "day-first"


def _midnight_s(date: str, order: DateOrder) -> float:
    if match := _YEAR_FIRST.fullmatch(date):
        year, month, day = match.groups()
    elif match := _YEAR_LAST.fullmatch(date):
        day, _, month, year = match.groups()
        if day.isalpha() or (month.isdigit() and order == "month-first"):
            day, month = month, day
    else:
        raise ValueError(date)
    month_number = int(month) if month.isdigit() else _MONTHS.index(month[:3]) + 1
    full_year = int(year) + (2000 if len(year) == 2 else 0)
    return datetime(full_year, month_number, int(day), tzinfo=UTC).timestamp()
