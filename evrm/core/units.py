"""Quantities as people write them, and as we show them."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

_QUANTITY = re.compile(r"\s*(\d+\.?\d*|\.\d+)(e[-+]?\d{1,3})?\s*([a-z/%]*)\s*", re.I | re.A)
_PREFIXES = "kmgt"

_CORES = {"": 1.0, "core": 1.0, "cores": 1.0, "m": 1e-3}
# As in Docker, every spelling of a memory size is binary: 512m, 512MB and 512MiB are equal.
_BYTES = {"": 1.0, "b": 1.0} | {
    prefix + tail: 1024.0**power
    for power, prefix in enumerate(_PREFIXES, 1)
    for tail in ("", "b", "i", "ib")
}
_BITS_A_SECOND = {
    prefix + tail: 1000.0**power / 8
    for power, prefix in enumerate(("", *_PREFIXES))
    for tail in ("bit", "bit/s", "bps", "b/s")
}
_BYTES_A_SECOND = {
    prefix + binary + tail: base**power
    for power, prefix in enumerate(("", *_PREFIXES))
    for binary, base in (("", 1000.0), ("i", 1024.0))
    for tail in ("b/s", "bps")
}
_SECONDS = {
    "": 1.0,
    "us": 1e-6,
    "ms": 1e-3,
    "s": 1.0,
    "m": 60.0,
    "min": 60.0,
    "h": 3600.0,
    "d": 86400.0,
    "w": 604800.0,
}


def _scaled(value: object, units: Mapping[str, float], kind: str, examples: str) -> float:
    match = _QUANTITY.fullmatch(str(value))
    if match and (unit := match[3].lower()) in units:
        amount = float(match[1] + (match[2] or "")) * units[unit]
        if amount < 2.0**62:
            return amount
    raise ValueError(f"{str(value)[:40]!r} is not {kind}; write it like {examples}")


def parse_cores(value: object) -> float:
    return _scaled(value, _CORES, "an amount of CPU", "1.5 or 500m")


def parse_bytes(value: object) -> float:
    return _scaled(value, _BYTES, "a memory size", "512MiB or 2G")


def parse_rate(value: object) -> float:
    """Bytes a second. A capital B means bytes and a small one bits; a bare number is bytes."""
    in_bytes = re.search(r"B(/[sS]|ps)", str(value))
    units = _BYTES_A_SECOND if in_bytes else _BITS_A_SECOND
    return _scaled(value, {"": 1.0, **units}, "a bandwidth", "100Mbit or 12MB/s")


def parse_throughput(value: object) -> float:
    """Bytes a second. A size alone, as Docker takes it, is that much a second."""
    in_bytes = _BYTES_A_SECOND if re.search(r"B(/[sS]|ps)", str(value)) else {}
    return _scaled(value, _BYTES | in_bytes, "a disk's throughput", "100MiB/s or 200MB/s")


def parse_seconds(value: object) -> float:
    return _scaled(value, _SECONDS, "a duration", "100ms, 30s or 5m")


def parse_ratio(value: object) -> float:
    text = str(value).strip()
    ratio = _scaled(text, {"": 1.0, "%": 0.01}, "a part of a whole", "25% or 0.25")
    if ratio > 1:
        raise ValueError(f"{text[:40]!r} is more than the whole; write it like 25% or 0.25")
    return ratio


def parse_count(value: object) -> float:
    return _scaled(value, {"": 1.0}, "a number", "100 or 2.5")


@dataclass(frozen=True)
class Unit:
    name: str  # of the base unit, as the name of a metric ends
    parse: Callable[[object], float]
    show: Callable[[float], str]
    stored_as: str  # the format that keeps all that matters of an amount
    multiples: tuple[float, ...] = (1.0,)  # amounts that `show` counts in, for round ticks


def _show_cores(cores: float) -> str:
    return f"{cores:.3f}" if 0 < cores < 0.01 else f"{cores:.2f}"


def _show_bytes(size_bytes: float) -> str:
    return _with_unit(size_bytes, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def _show_bits(bytes_s: float) -> str:
    return _with_unit(bytes_s * 8, 1000, ("bit", "kbit", "Mbit", "Gbit", "Tbit"))


def _show_frequency(count: float) -> str:
    return _with_unit(count, 1000, ("", "k", "M")) + "/s"


def show_latency(seconds: float | None) -> str:
    if seconds is None or not seconds >= 0:
        return "?"
    return f"{seconds * 1000:.3g}ms" if seconds < 0.9995 else f"{seconds:.3g}s"


CORES = Unit("cores", parse_cores, _show_cores, "%.5g")
BYTES = Unit("bytes", parse_bytes, _show_bytes, "%.0f", (1, 2**10, 2**20, 2**30, 2**40))
BANDWIDTH = Unit("bytes_per_second", parse_rate, _show_bits, "%.0f", (1 / 8,))
THROUGHPUT = Unit(
    "bytes_per_second", parse_throughput, lambda b: f"{_show_bytes(b)}/s", "%.0f", BYTES.multiples
)
FREQUENCY = Unit("per_second", parse_count, _show_frequency, "%.6g")
RATIO = Unit("ratio", parse_ratio, "{:.0%}".format, "%.4g")
WATTS = Unit("watts", parse_count, "{:.0f}W".format, "%.1f")
COUNT = Unit("units", parse_count, "{:.4g}".format, "%.7g")


def _with_unit(value: float, base: int, units: tuple[str, ...]) -> str:
    power = 0
    while abs(value) >= base - 0.5 and power < len(units) - 1:
        value /= base
        power += 1
    return f"{value:.{3 if abs(value) < 999.5 else 4}g}{units[power]}"


def printable(text: str) -> str:
    """Untrusted text with control characters spelled out, safe for a terminal or a log."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
