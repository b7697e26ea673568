"""Answers to the questions that a trace file can leave open."""

from dataclasses import dataclass
from typing import Literal

from evrm.core.errors import EvrmError

Decimal = Literal["point", "comma"]
DateOrder = Literal["day-first", "month-first"]
Resource = Literal["cpu", "cpu-percent", "memory", "net_in", "net_out"]
TimeUnit = Literal["s", "ms", "us", "ns", "days"]


@dataclass(frozen=True)
class TraceOptions:
    """None means: work it out from the file, and stop if the file does not tell."""

    decimal: Decimal | None = None
    date_order: DateOrder | None = None
    time_unit: TimeUnit | None = None
    """The unit of numeric times. `days` is a spreadsheet's date serial."""
    request_cpu_ms: float = 10.0
    """The CPU time of one request, for traces that hold only request rates."""
    resource: Resource | None = None
    """What an export of Prometheus or Grafana holds. In `cpu-percent`, 100 is one core."""
    step_s: float | None = None
    """The time between two rounds of docker stats that were logged without times."""

    def __post_init__(self) -> None:
        if not 0 < self.request_cpu_ms <= 3_600_000:
            raise EvrmError(
                f"--request-cpu-ms is {self.request_cpu_ms:g}: give a time above 0 and up to "
                "an hour, such as 10."
            )
