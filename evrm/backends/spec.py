"""What a backend declares about itself."""

import contextlib
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from evrm.core.contracts import Backend, Capabilities, Executor, Monitor
from evrm.core.errors import EvrmError

if TYPE_CHECKING:  # `evrm --help` lists the backends, and should not wait for pydantic
    from evrm.config.schema import Config


@dataclass(frozen=True)
class Size:
    """Fixed limits for one instance."""

    name: str
    service: str | None  # Compose's "project/service"
    weight: float  # of the CPU, as a multiple of the default
    usual_cores: float
    cores: float | None  # None for no quota
    memory_mib: int | None  # None where its use was never known
    was_short: bool


@dataclass(frozen=True)
class Spec:
    """Its functions import the engine's library themselves, so only a backend in use costs any."""

    name: str  # for --backend, its config section and its journal entries
    can: Capabilities
    found: Callable[["Config"], bool]  # whether to use it when no backend is named
    open_executor: Callable[["Config"], Executor]
    open_monitor: Callable[["Config", Executor], Monitor]  # it may share the executor's connection
    # Hints for people.
    opt_in: str  # how to opt an instance in, other than with --manage
    limits_title: str
    write_limits: Callable[[Sequence[Size]], str]  # fixed limits, in the engine's own words
    guests: bool = False  # its instances are virtual machines
    describe: Callable[[str], str] = lambda endpoint: f" at {endpoint}" * bool(endpoint)
    # Other engines that could have been used: a note on each, by its name.
    passed_over: Callable[["Config"], dict[str, str]] = lambda config: {}
    not_running: Callable[[], str | None] = lambda: None  # the cure, if it is installed but off
    migrates: bool = False  # its instances can arrive from other hosts, with their entries

    def open(self, config: "Config") -> Backend:
        with contextlib.ExitStack() as on_failure:
            executor = on_failure.enter_context(contextlib.closing(self.open_executor(config)))
            backend = Backend(self.name, self.open_monitor(config, executor), executor, self.can)
            on_failure.pop_all()
        return backend


def require(library: str, extra: str) -> None:
    if importlib.util.find_spec(library) is None:
        raise EvrmError(
            f"the {library} backend needs the {extra} extra;"
            f' in EVRM\'s folder run: pip install ".[{extra}]"'
        )
