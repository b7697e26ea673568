"""Saved answers of Prometheus, and Grafana's tables with a column for each instance.

Each holds one resource, and often does not say which. Files in one folder are joined by instance.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from evrm.core.errors import EvrmError
from evrm_envs.traces.assemble import Piece, counter_rates
from evrm_envs.traces.files import NotATraceError, TextFile, stem
from evrm_envs.traces.header import candidates
from evrm_envs.traces.numbers import read_numbers
from evrm_envs.traces.options import TraceOptions
from evrm_envs.traces.series import Labels, Who, combined, full_names, sums_among, to_arrays, who_is
from evrm_envs.traces.table import SUMMARY, Chunk, Table, key_of, quoted
from evrm_envs.traces.times import read_times
from evrm_envs.traces.trace import Floats, joined
from evrm_envs.traces.units import PERCENT, UNITS

_Series = tuple[Labels, Floats, Floats]

_TELLING_WORDS = {
    "cpu": r"cpu",
    "memory": r"mem",
    "net_in": r"net_in|receive|(?<![a-z])rx(?![a-z])",
    "net_out": r"net_out|transmit|(?<![a-z])tx(?![a-z])",
}
_NO_USE = re.compile(r"limit|request|quota|throttl|period|spec|share|ceiling|packet|error|cache")
_TIME_TITLES = {"time", "timestamp"}
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')
_SUMS = "passed over the sums of whole pods and parent cgroups"
_CHOICES = "--resource cpu, cpu-percent, memory, net_in or net_out"


def read_answer(file: TextFile, options: TraceOptions) -> list[Piece] | None:
    """None if the file is no answer to `query_range`."""
    start = "".join(file.head)[:5000]
    if not (start.lstrip().startswith("{") and re.search(r'"(status|resultType)"', start)):
        return None
    try:
        answer = json.loads("".join(file.lines()))
        if answer.get("status") == "error":
            raise NotATraceError(f"{file.path} holds an error of Prometheus: run the query again.")
        data = answer.get("data", answer)
        if data["resultType"] != "matrix":
            raise NotATraceError(f"{file.path} holds one moment: export it with query_range.")
        found = [
            ({key: str(text) for key, text in each["metric"].items()}, *to_arrays(each["values"]))
            for each in data["result"]
        ]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise NotATraceError(
            f"{file.path} is no whole answer of Prometheus: export it again."
        ) from None
    return list(_pieces(file, options, "prometheus", found))


def read_wide(file: TextFile, options: TraceOptions) -> list[Piece] | None:
    """A column for each series. None unless some column is the time."""
    # The last of them is the header proper, with no title above it taken in.
    headers = [
        (titles, separator, line)
        for titles, separator, line in candidates(file.head)
        if separator != " " and len(titles) > 1 and _TIME_TITLES & set(map(key_of, titles))
    ]
    if not headers:
        return None
    titles, separator, line = [header for header in headers if header[2] == headers[0][2]][-1]
    roles: list[str | None] = []
    labels: dict[str, Labels] = {}
    for at, title in enumerate(titles):
        if key_of(title) in _TIME_TITLES and "time" not in roles:
            roles.append("time")
        elif not title or SUMMARY.match(title):
            roles.append(None)
            file.note("passed over the columns of totals, and any without a title")
        else:
            twins = titles[:at].count(title)
            roles.append(str(at))
            labels[str(at)] = {"legend": f"{title} ({twins + 1})"} if twins else _labels_in(title)
    table = Table(file, options, titles, roles, separator, line, "grafana")
    if not any(table.rows()):
        raise NotATraceError(f"{file.path} has a header but no rows: export it again.")
    resources = {role: _resource_of(file, options, each) for role, each in labels.items()}
    columns = defaultdict(list)

    def keep_values(chunk: Chunk) -> Chunk:
        for role, resource in resources.items():
            if resource == "cpu-percent":  # `_pieces` scales it
                columns[role].append(read_numbers(chunk, role, dict.fromkeys(PERCENT, 1.0)))
            elif resource == "cpu" and any("%" in cell for cell in chunk.cells[role]):
                advice = "if 100% is one core, pass --resource cpu-percent; else export cores"
                raise table.error(line, f"{quoted(table.title(role))} is in percent: {advice}")
            elif resource:
                columns[role].append(read_numbers(chunk, role, UNITS[resource]))
        return chunk

    time_s = read_times(table, map(keep_values, table.chunks()), None, dated=True)
    found = [(labels[role], time_s, joined(columns[role])) for role in labels]
    return list(_pieces(file, options, "grafana", found))


def _labels_in(title: str) -> Labels:
    """A column is titled by its legend, or else by its series."""
    if not (pairs := _LABEL.findall(title)):
        return {"legend": title}
    name = title.partition("{")[0].strip()
    return dict(pairs) | ({"__name__": name} if name else {})


def _resource_of(file: TextFile, options: TraceOptions, labels: Labels) -> str | None:
    """None for a metric that is nobody's use."""
    metric = labels.get("__name__")
    words = (metric or stem(file.path)).lower()
    fitting = [resource for resource, word in _TELLING_WORDS.items() if re.search(word, words)]
    if options.resource and not (metric and fitting):
        return options.resource
    if len(fitting) == 1 and not _NO_USE.search(words):
        if not metric:
            unit = ", in cores and not cpu-percent" * (fitting == ["cpu"])
            file.note(f"read as {fitting[0]}{unit}, by the file's name (--resource)")
        return fitting[0]
    if metric:
        file.note(f"passed over the metric {quoted(metric)}")
        return None
    raise NotATraceError(
        f"{file.path} does not say what it holds: pass {_CHOICES}; or title a table's columns so."
    )


def _pieces(
    file: TextFile, options: TraceOptions, format: str, found: Iterable[_Series]
) -> Iterator[Piece]:
    parts: dict[tuple[Who, str], list[tuple[Floats, Floats]]] = defaultdict(list)
    metrics: dict[str, str] = {}
    for labels, time_s, values in found:
        if not (resource := _resource_of(file, options, labels)):
            continue
        if not (who := who_is(labels)):
            file.note(_SUMS)
            continue
        if resource == "cpu-percent":
            resource, values = "cpu", values / 100
        if (metric := labels.get("__name__", "")) != metrics.setdefault(resource, metric):
            both = f"{quoted(metrics[resource])} and {quoted(metric)}"
            raise EvrmError(f"{file.path}: {both} both give {resource}: export only one.")
        if metric.endswith("_total"):
            values = counter_rates(time_s, values, file.note)
        parts[who, resource].append((time_s, values))
    if not parts:
        raise NotATraceError(f"{file.path} has no series of an instance's use: check its query.")
    if sums := sums_among({who for who, _ in parts}):
        file.note(_SUMS)
        parts = {key: own for key, own in parts.items() if key[0] not in sums}
    names = full_names(who for who, _ in parts)
    for (who, resource), own in parts.items():
        # A restart leaves two series of memory for a while.
        time_s, values = combined(own, largest=resource == "memory")
        name, notes = names[who] or stem(file.path), tuple(file.notes)
        if time_s.size:
            yield Piece(
                file.path,
                format,
                name,
                False,
                who.backend,
                time_s,
                {resource: values},
                notes,
                who.service,
            )
