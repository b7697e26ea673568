"""What containers and guests have in common, for a run."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from evrm_bench.contender import Contender
from evrm_bench.scenario import Job, Tenant


@dataclass(frozen=True)
class Options:
    """What the command line says about this host and its tools."""

    scale: float = 1.0
    model: Path | None = None
    dacapo: Path | None = None
    java: str = "java"
    http_load: Path | None = None
    traces: Path | None = None
    guest_kernel: Path | None = None
    guest_partition: str | None = None
    emulate: bool = False
    mixes: tuple[int, ...] = ()  # none stands for all
    whole_host: bool = False  # its swap may be emptied, and its memory squeezed


@dataclass
class Outcome:
    """How a job went. `seconds` is set by jobs that time themselves."""

    output: str = ""
    problem: str | None = None
    seconds: float | None = None
    failed_requests: int = 0
    latencies_s: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Reading:
    """The kernel's or the hypervisor's figures, by resource. NaN is unknown, inf is no limit."""

    levels: dict[str, float]
    counters: dict[str, float]
    limits: dict[str, float]


class Stage(Protocol):
    """A scenario's tenants on one engine. `run` is called from one thread per tenant."""

    backend: str

    def occupied(self, contender: Contender) -> AbstractContextManager[None]:
        """Fresh tenants under the static split, or under no limits. Leaving ends their jobs."""

    def tool(self, job: Job) -> str:
        """The program that really runs the job."""

    def run(self, tenant: Tenant, job: Job, seed: int) -> Outcome: ...

    def read(self, tenant: Tenant) -> Reading: ...

    def harm(self) -> tuple[int, float | None]:
        """OOM kills, and seconds stalled on memory, of all tenants since they were fresh."""


class Interruption:
    """Signals only set a flag, so that nothing is ever half made or half removed."""

    def __init__(self) -> None:
        self._asked = False

    @contextmanager
    def catching(self) -> Iterator[None]:
        numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        before = [signal.signal(n, lambda *_: setattr(self, "_asked", True)) for n in numbers]
        try:
            yield
        finally:
            for number, handler in zip(numbers, before, strict=True):
                signal.signal(number, handler)

    def wait(self, timeout_s: float, until: Callable[[], object] = bool) -> bool:
        """Whether `until` came true in time. Raises KeyboardInterrupt after a signal."""
        deadline_s = time.monotonic() + timeout_s
        while not self._asked:
            if until():
                return True
            if (left_s := deadline_s - time.monotonic()) <= 0:
                return False
            time.sleep(min(left_s, 0.1))
        raise KeyboardInterrupt
