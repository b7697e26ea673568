"""Find the line that names a known format's columns. It also tells the separator."""

import csv
import re
from collections.abc import Iterator

from evrm_envs.traces.files import HEADER_SEARCH_LINES, NotATraceError, TextFile
from evrm_envs.traces.formats import Format
from evrm_envs.traces.options import TraceOptions
from evrm_envs.traces.table import Table, quoted

_LONGEST_HEADER = 20_000


def find_table(
    file: TextFile, formats: tuple[Format, ...], options: TraceOptions
) -> tuple[Format, Table] | None:
    timeless = None
    for titles, separator, line in candidates(file.head):
        fits = [(form, roles) for form in formats if (roles := form.roles_of(titles))]
        if not fits:
            continue
        form, roles = max(fits, key=lambda fit: ("time" in fit[1], len(set(fit[1]) - {None})))
        if separator == " " and (None in roles or titles[0].startswith("#")):
            continue  # prose that merely mentions time and cpu
        if "time" not in roles:
            timeless = (
                timeless or f"{file.path} line {line}: the header {quoted(', '.join(titles))}"
            )
            continue
        table = Table(file, options, titles, roles, separator, line, form.name)
        for position, role in enumerate(roles):
            if role and roles.index(role) < position:
                both = f"{quoted(table.title(role))} and {quoted(titles[position])}"
                raise table.error(
                    line, f"the columns {both} both give {role}: rename or remove one"
                )
        return form, table
    if timeless:
        advice = "add one named time, with seconds or dates"
        raise NotATraceError(f"{timeless} has no time column: {advice}.")
    return None


def candidates(head: list[str]) -> Iterator[tuple[list[str], str, int]]:
    """Every way to read one of the first lines as titles, with a row of units below or without."""
    for number, line in enumerate(head[:HEADER_SEARCH_LINES], start=1):
        for separator in sorted(",;\t| ", key=lambda s: (s == " ", -line.count(s))):
            titles = _split(line, separator)
            below = _split(head[number], separator) if number < len(head) else []
            units = "".join(below) if len(below) == len(titles) > 1 else ""
            if re.search(r"[^\W_]|%", units) and not re.search(r"\d", units):
                yield list(map(_with_unit, titles, below)), separator, number + 1
            yield titles, separator, number


def _split(line: str, separator: str) -> list[str]:
    rows = csv.reader([line[:_LONGEST_HEADER]], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in next(rows, [])] if len(line) <= _LONGEST_HEADER else []


def _with_unit(title: str, unit: str) -> str:
    unit = unit.strip("[]()- ")
    return f"{title} [{unit}]" if unit and not title.endswith(("]", ")")) else title
