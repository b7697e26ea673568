"""A summary of a stack as tables and notes."""

from evrm.core.resources import MIB
from evrm_bench.contender import short_name, takeovers
from evrm_bench.scenario import ROOMY
from evrm_bench.stack.summary import Summary

Table = tuple[list[str], list[list[str]]]
_SATURATED = 0.7


def _name(row: Summary) -> str:
    return short_name(row["policy"])


def _median(row: Summary, key: str, digits: int, unit: float = 1) -> str:
    figure = row["figures"].get(key)
    return f"{figure['median'] / unit:.{digits}f}" if figure else "-"


def _ratio(row: Summary, key: str) -> str:
    if row["policy"] == ROOMY or not (ratio := row["vs_roomy"].get(key)):
        return "-"
    median, low, high = (ratio[part] for part in ("median", "low", "high"))
    return f"{median:.2f} ({low:.2f}-{high:.2f})" if low < high else f"{median:.2f}"


def memory(summary: Summary) -> Table:
    return ["policy", "good", "MiB", "store", f"/{ROOMY}", "wake, s", "cores", "OOM", "failed"], [
        [
            _name(row),
            f"{row['good_runs']}/{row['runs']}",
            _median(row, "memory_bytes", 0, MIB),
            _median(row, "store_bytes", 0, MIB),
            _ratio(row, "memory_bytes"),
            _median(row, "wake_s", 2) + "+" * bool(row["never_woke"]),
            _median(row, "daemon_cores", 3),
            str(row["oom_kills"]),
            str(row["failed_requests"]),
        ]
        for row in summary["policies"]
    ]


def speed(summary: Summary) -> Table:
    keys = (key for row in summary["policies"] for key in row["figures"])
    active = dict.fromkeys(key.partition(".")[0] for key in keys if key.endswith(".requests_per_s"))
    raw = ["requests/s", f"/{ROOMY}", "p99, ms", f"/{ROOMY}"]
    return ["service", "policy", *raw, "speed", "tail", "misses"], [
        [
            service,
            _name(row),
            _median(row, f"{service}.requests_per_s", 0),
            _ratio(row, f"{service}.requests_per_s"),
            _median(row, f"{service}.p99_s", 2, 0.001),
            _ratio(row, f"{service}.p99_s"),
            _ratio(row, f"{service}.speed"),
            _ratio(row, f"{service}.tail"),
            _median(row, f"{service}.misses", 2),
        ]
        for service in active
        for row in summary["policies"]
    ]


def notes(summary: Summary) -> list[str]:
    lines = ["MiB includes the compressed store; cores is the contender's own CPU"]
    lines += [f"speed and tail are free of drift, and over {ROOMY}'s; misses are pages a request"]
    lines += [f"ran: {tool}" for tool in summary["tools"]]
    if summary["scale"] != 1:
        lines.append(f"scaled by {summary['scale']:g}")
    for row in summary["policies"]:
        name = _name(row)
        lines += [row["policy"]] * (name != row["policy"])
        lines += [f"{name} failed: {problem}" for problem in row["problems"]]
        others = takeovers(name, row["decided_by"])
        lines += [f"{name}: {other} took over at times" for other in others]
        if (busy := row["figures"].get("serving_busy")) and busy["high"] > _SATURATED:
            lines.append(f"{name}: CPUs were up to {busy['high']:.0%} busy, so p99 shows queues")
        if count := row["never_woke"]:
            lines.append(f"{name}: in {count} of its runs, wake-up ended before full speed")
    return lines
