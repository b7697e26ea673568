"""The known formats: which columns each has, and how they become cores and bytes."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from evrm.core.errors import EvrmError
from evrm_envs.traces.numbers import (
    BYTES,
    BYTES_PER_S,
    CORES,
    PERCENT,
    Units,
    advice_on,
    is_unknown,
    read_numbers,
    unit_size,
)
from evrm_envs.traces.options import TraceOptions
from evrm_envs.traces.table import NAME_ROLES, Table, key_of, quoted
from evrm_envs.traces.times import SECONDS
from evrm_envs.traces.trace import RESOURCES, Floats

Series = dict[str, Floats]


@dataclass(frozen=True)
class Format:
    name: str
    roles: Callable[[str], str | None]
    """The role of the column with this title, or None to ignore it."""
    telling_roles: tuple[str, ...]
    """Any one of these in a header identifies the format."""
    convert: Callable[[Table, TraceOptions], Series]
    """Series named after a resource, `<resource>_pressure` or `<resource>_total`."""
    dated: bool = False


def _by_title(titles: dict[str, str]) -> Callable[[str], str | None]:
    roles = {key_of(title): role for title, role in titles.items()}
    return lambda title: roles.get(key_of(title))


# Plain tables and recordings

_PLAIN_UNITS: dict[str, Units] = {
    "time": SECONDS,
    "cpu": CORES,
    "memory": BYTES,
    "net_in": BYTES_PER_S,
    "net_out": BYTES_PER_S,
}
_PRESSURES = tuple(f"{resource}_pressure" for resource in RESOURCES)
_plain_role = _by_title(
    {role: role for role in (*NAME_ROLES, "backend", "date", *_PLAIN_UNITS, *_PRESSURES)}
    | {"timestamp": "time", "datetime": "time", "mem": "memory"}
)


def _split_title(title: str) -> tuple[str | None, str]:
    """The role and unit in a title such as `cpu`, `Memory (MiB)` or `time_ms`."""
    if "%" not in title and (role := _plain_role(title)):
        return role, ""
    if match := re.fullmatch(r"(.+?) ?(?:[(\[](.*)[)\]]|_?(%))", title):
        return _plain_role(match[1]), match[2] or match[3] or ""
    for gap in re.finditer(r"[_ ]", title):
        role, unit = _plain_role(title[: gap.start()]), title[gap.end() :]
        if role in _PLAIN_UNITS and unit_size(unit, _PLAIN_UNITS[role]):
            return role, unit
    return None, ""


def title_unit(table: Table, role: str) -> float | None:
    """The size of the unit in a plain column's title, if it names one."""
    _, unit = _split_title(table.titles[role])
    if not unit or (role == "time" and unit.lower() in ("utc", "gmt", "date", "unix", "epoch")):
        return None
    size = unit_size(unit, _PLAIN_UNITS[role])
    if size is None:
        advice = "use s, ms, min, h or UTC" if role == "time" else advice_on(_PLAIN_UNITS[role])
        raise EvrmError(
            f"{table.path}: the unit of column {quoted(table.titles[role])} is not clear: {advice}."
        )
    return size


def _convert_plain(table: Table, options: TraceOptions) -> Series:
    series = {
        role: read_numbers(table, role, options, _PLAIN_UNITS[role], title_unit(table, role) or 1)
        for role in RESOURCES
        if role in table.cells
    }
    for role in _PRESSURES:
        if role in table.cells:
            series[role] = read_numbers(table, role, options, PERCENT)
            if (above := np.flatnonzero(series[role] > 1)).size:
                raise table.error(role, int(above[0]), "is above 1: give a ratio from 0 to 1")
    return series


PLAIN = Format("plain", lambda title: _split_title(title)[0], RESOURCES, _convert_plain)
RECORDING = replace(PLAIN, name="recording", roles=_plain_role)


# Grid Workloads Archive: Bitbrains and Materna

_GWA_TITLES = {
    "Timestamp [ms]": "time",
    "Timestamp": "time",
    "CPU cores": "cores",
    "CPU usage [%]": "cpu",
    "Memory usage [KB]": "memory",
    "Network received throughput [KB/s]": "net_in",
    "Network transmitted throughput [KB/s]": "net_out",
}
_GWA_UNITS: Units = {**BYTES, **BYTES_PER_S, "kb": 1024.0, "kb/s": 1024.0}


def _convert_gwa(table: Table, options: TraceOptions) -> Series:
    series = {
        role: read_numbers(table, role, options, _GWA_UNITS, 1024.0)
        for role in RESOURCES[1:]
        if role in table.cells
    }
    table.notes.append("KB read as 1024 bytes")
    if "cores" not in table.cells:
        table.notes.append("no CPU figures: the column 'CPU cores' is missing")
        return series
    cores = read_numbers(table, "cores", options)
    if "cpu" in table.cells:
        series["cpu"] = cores * read_numbers(table, "cpu", options, PERCENT, 0.01)
        table.notes.append("cpu is 'CPU usage [%]' times 'CPU cores'")
    if (off := cores == 0).any():
        table.notes.append("rows with 0 cores (the VM was off) are unknown, not zero")
        for values in series.values():
            values[off] = np.nan
    return series


BITBRAINS = Format("bitbrains", _by_title(_GWA_TITLES), ("cores", *RESOURCES), _convert_gwa)
MATERNA = Format(
    "materna",
    _by_title(_GWA_TITLES | {"Memory usage [%]": "memory_share", "Disk size [GB]": "disk"}),
    ("memory_share", "disk"),
    _convert_gwa,
    dated=True,
)


# Nezha. Its TimeStamp column is corrupt in one published file, so Time is used.

_NEZHA_UNITS: dict[str, tuple[Units, float]] = {
    "cpu": (CORES, 1e-3),
    "memory": (BYTES, 2.0**20),
    "net_in": (BYTES_PER_S, 1.0),
    "net_out": (BYTES_PER_S, 1.0),
}


def _convert_nezha(table: Table, options: TraceOptions) -> Series:
    table.notes.append("network columns taken as bytes a second; the data set does not define them")
    return {
        role: read_numbers(table, role, options, units, scale)
        for role, (units, scale) in _NEZHA_UNITS.items()
        if role in table.cells
    }


NEZHA = Format(
    "nezha",
    _by_title(
        {
            "Time": "time",
            "PodName": "instance",
            "CpuUsage(m)": "cpu",
            "MemoryUsage(Mi)": "memory",
            "NetworkReceiveBytes": "net_in",
            "NetworkTransmitBytes": "net_out",
        }
    ),
    RESOURCES,
    _convert_nezha,
    dated=True,
)


# docker stats, with a time added to each row by whoever collected it


def _halves(table: Table, role: str, options: TraceOptions) -> Iterator[Floats]:
    """Both sides of cells such as `880MB / 469MB`."""
    pairs = [("" if is_unknown(cell) else cell).partition("/") for cell in table.cells[role]]
    for side in (0, 2):
        cells = [pair[side] for pair in pairs]
        yield read_numbers(replace(table, cells=table.cells | {role: cells}), role, options, BYTES)


def _convert_docker(table: Table, options: TraceOptions) -> Series:
    series = {}
    if "cpu" in table.cells:
        series["cpu"] = read_numbers(table, "cpu", options, PERCENT, 0.01)
    if "net" in table.cells:
        series["net_in_total"], series["net_out_total"] = _halves(table, "net", options)
        table.notes.append("network rates come from counters of three digits, so they are coarse")
    if "memory" in table.cells:
        series["memory"], limit = _halves(table, "memory", options)
        if (stopped := limit == 0).any():
            table.notes.append("rows of stopped containers (0B / 0B) are unknown, not zero")
            for values in series.values():
                values[stopped] = np.nan
    return series


DOCKER_STATS = Format(
    "docker-stats",
    _by_title(
        {
            "TimeStamp": "time",
            "Time": "time",
            "Name": "instance",
            "Container": "container",
            "CONTAINER ID": "container",
            "CPUPerc": "cpu",
            "CPU %": "cpu",
            "MemUsage": "memory",
            "MEM USAGE / LIMIT": "memory",
            "NetIO": "net",
        }
    ),
    ("cpu", "memory", "net"),
    _convert_docker,
    dated=True,
)

# Where a header fits several, the one that explains the most columns wins, then the first.
FORMATS = (PLAIN, BITBRAINS, MATERNA, NEZHA, DOCKER_STATS)
