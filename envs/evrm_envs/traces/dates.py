"""Read dates and clock times with pandas, in fixed formats only."""

import re
from calendar import month_abbr
from itertools import product

import numpy as np
import pandas as pd

from evrm_envs.traces.options import DateOrder
from evrm_envs.traces.table import Chunk, Table
from evrm_envs.traces.trace import Floats

HOUR = r"^\d{1,5}(?=:\d\d)"
YEAR_LAST = r"^(\d\d?) (\d\d?) \d{4}"
_PLAIN_ISO = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:[0-5]\d(\.\d+)?(Z|[+-]\d\d:\d\d)?"
# Each step brings a date nearer to `31 JAN 2025 2:05PMZ`. M= is Go's monotonic clock.
_RESPELLINGS = {
    r"^(MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*[.,]? |(?<=\d)(ST|ND|RD|TH)\b| AT\b| M=[+-][\d.]+$": "",
    r"([+-]\d\d:?\d\d) [A-Z]{3,5}\b|(?:UTC|GMT)(?=[+-])": r"\1",
    r" ?(?:([AP])\.?(M)\b\.?|(?=[+-]\d+:?\d*$))": r"\1\2",
    r" ?(UTC|GMT|Z)\b": "Z",
    r"^([A-Z]+ +\d\d?)( \d+:.*)( \d{4})$": r"\1\3\2",
    r"^(\d+|[A-Z]{3})[A-Z]*[-/. ]+(\d+|[A-Z]{3})[A-Z]*[-/., ]+(\d+)(?![\d:])[,_T ]*": r"\1 \2 \3 ",
    r"^((?:\d\d?|[A-Z]+) \w+) (\d\d) ": r"\1 20\2 ",
    r"^(\d{8})(\d{4,6})$": r"\1T\2",
}
_DAYS = {"day-first": "%d %m %Y", "month-first": "%m %d %Y"}
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M%p", " %I:%M:%S%p", " %I:%M:%S.%f%p")


def respelled(text: "pd.Series[str]") -> "pd.Series[str]":
    if text.str.fullmatch(_PLAIN_ISO).all():  # the usual case, and respelling is slow
        return text
    text = text.str.normalize("NFKC").str.upper().str.strip()
    for pattern, replacement in _RESPELLINGS.items():
        text = text.str.replace(pattern, replacement, regex=True)
    return text.str.replace(",", ".").str.strip()


def date_text(chunk: Chunk) -> "pd.Series[str]":
    """The times as written, behind their dates where those have a column of their own."""
    text = chunk.cells["time"].str.strip()
    if "date" not in chunk.cells:
        return text
    return text.mask(text.str.match(HOUR), chunk.cells["date"] + " " + text)


def unix_s(text: "pd.Series[str]", order: DateOrder = "day-first") -> Floats:
    """Seconds for respelled dates. The first NaN marks the first that is none."""
    # Left to guess, pandas swaps day and month where that fits, and makes up what is missing.
    days = (_DAYS[order], "%Y %m %d", "%d %b %Y", "%b %d %Y", "%Y %b %d")
    forms = ["ISO8601", *map("".join, product(days, _CLOCKS, ("", "%z")))]
    # Even in a fixed format it takes `2025` and `now`.
    text = text.where(text.str.match(r"\d{8}|\w+[ -]\w+[ -]\d"), "")
    time_s = np.full(len(text), np.nan)
    while (left := np.isnan(time_s)).any():
        first = text.iloc[int(left.argmax())]
        fits = (f for f in forms if pd.notna(pd.to_datetime(first, format=f, errors="coerce")))
        if (form := next(fits, None)) is None:
            break
        forms.remove(form)
        times = pd.to_datetime(text[left], format=form, utc=True, errors="coerce")
        since = times.dt.tz_localize(None).to_numpy() - np.datetime64(0, "s")
        # A float cannot hold nanoseconds since 1970, so the fraction is added on its own.
        whole, second = since.astype("m8[s]"), np.timedelta64(1, "s")
        time_s[left] = whole / second + (since - whole) / second
    return time_s


def settle_order(table: Table) -> DateOrder:
    """Decide whether 01/02/2025 is in January or February, from the whole column."""
    doubt = None
    for chunk in table.chunks():
        parts = respelled(text := date_text(chunk)).str.extract(YEAR_LAST)
        first, second = parts.fillna(0).to_numpy(int).T
        if (telling := np.maximum(first, second) > 12).any():
            return "day-first" if first[telling][0] > 12 else "month-first"
        if not doubt and (first != second).any():
            row = int(np.argmax(first != second))
            doubt = chunk, row, first[row], second[row], text.iloc[row]
    if doubt:
        chunk, row, a, b, date = doubt
        if not re.search(r"\d\. ?\d\d?\.", date):
            advice = "say which with --date-order day-first or --date-order month-first"
            problem = f"could be {a} {month_abbr[b]} or {b} {month_abbr[a]}: {advice}"
            raise chunk.error("time", row, problem)
        table.file.note("dates with points read as day.month.year")
    return "day-first"
