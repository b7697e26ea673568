"""The units that a title or a cell may name, with their sizes in base units."""

import re
from functools import lru_cache

Units = dict[str, float]

_PREFIXES = {"": 1.0} | {
    prefix + binary: float(base**power)
    for power, prefix in enumerate("kmgt", start=1)
    for binary, base in (("", 1000), ("i", 1024))
}
BYTES = {p + unit: size for p, size in _PREFIXES.items() for unit in ("b", "byte", "bytes")}
BYTES |= {prefix: size for prefix, size in _PREFIXES.items() if prefix.endswith("i")}
_BITS = ("bit", "bit/s", "bits/s", "bps")
_RATES = {f"{unit}/s": size for unit, size in BYTES.items()}
_RATES |= {prefix + bits: size / 8 for prefix, size in _PREFIXES.items() for bits in _BITS}
_CORES = dict.fromkeys(("core", "cores", "cpu", "cpus", "vcpu", "vcpus"), 1.0)
_CORES |= {"m": 1e-3, "millicores": 1e-3}
SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60.0, "h": 3600.0}
SECONDS |= {"sec": 1.0, "second": 1.0, "seconds": 1.0, "minutes": 60.0, "hours": 3600.0}
SECONDS |= {"milliseconds": 1e-3, "microseconds": 1e-6, "nanoseconds": 1e-9}
PERCENT = {"%": 0.01}
UNITS = {"time": SECONDS, "cpu": _CORES, "memory": BYTES, "net_in": _RATES, "net_out": _RATES}

_ADVICE = {
    "mib": "use bytes, or a unit such as MiB or GB",
    "mib/s": "use bytes a second, or a unit such as MB/s or Mbit",
    "cores": "use cores, such as 0.5 for half of one core",
    "ms": "use s, ms, min, h or UTC",
}


def unit_size(unit: str, units: Units) -> float | None:
    """How many base units `unit` is."""
    return units.get(_plain(unit))


@lru_cache(maxsize=256)
def _plain(unit: str) -> str:
    """Letter case counts only in Mb/s against MB/s."""
    unit = re.sub(r"(?i)(/sec(ond)?|[ _]per[ _]s(ec(ond)?)?)$", "/s", unit.strip())
    unit = re.sub(r"^([KMGT]i?)b/s$", r"\1bit/s", unit)
    return re.sub(r"Bps$", "B/s", unit).lower()


def advice_on(units: Units) -> str:
    """The fix for a unit that is not among `units`."""
    return next((_ADVICE[unit] for unit in _ADVICE if unit in units), "write a bare number")
