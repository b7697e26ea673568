"""One opted-in instance, as the loop follows it."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from evrm.backend import Backend, Instance, Target
from evrm.calculator.standing import Standing
from evrm.config.instance import Terms
from evrm.daemon.balloon import Raises
from evrm.daemon.faults import Backoff
from evrm.daemon.ledger import Ledger, View
from evrm.daemon.meter import Meter
from evrm.errors import DeferredError, EvrmError, GoneError
from evrm.monitor.netdev import Port
from evrm.resources import CLASSES, MEMORY, RESOURCES, STANDARD

log = logging.getLogger(__name__)

_UNPROTECTED = "its reservation protects nothing until its slice has as large a MemoryLow"


@dataclass(eq=False)
class Member:
    backend: Backend
    instance: Instance
    terms: Terms
    ledger: Ledger
    meter: Meter = field(default_factory=Meter)  # from tick to tick
    fast_meter: Meter = field(default_factory=Meter)  # from one look of the guard to the next
    backoff: Backoff = field(default_factory=Backoff)  # of writes
    read_backoff: Backoff = field(default_factory=Backoff)
    share: list[float] = field(default_factory=lambda: [math.nan] * len(RESOURCES))
    ceiling: list[float] = field(default_factory=lambda: [math.inf] * len(RESOURCES))
    reasons: list[str] = field(default_factory=lambda: ["unchanged"] * len(RESOURCES))
    left_alone: dict[int, str] = field(default_factory=dict)  # resource -> why, as of this tick
    on_hold: str | None = None  # why nothing is changed just now
    rank: int = 0  # its class, or the one below if pinning was refused
    cpus: tuple[int, ...] | None = None
    standing: Standing = field(default_factory=Standing)
    weight: float = 1.0  # CPU weight as a multiple of its owner's
    needs_quota: bool = True  # False where weights alone divide the CPUs
    pin_refusal: str | None = None
    decided_on: View | None = None
    restarted: bool = False  # since its settings were last read
    target: Target | None = None
    audit_due_s: float = 0.0
    stranded_ticks: int = 0  # for how long its balloon has been small and unmanageable
    raises: Raises = field(default_factory=Raises)  # of its balloon
    returns_after_restore: bool = False
    left_different: list[str] | None = None  # by the last restore; None before any

    @property
    def key(self) -> str:
        return f"{self.backend.name}/{self.instance.id}"

    @property
    def ready(self) -> bool:
        return self.meter.has_rates and self.ledger.view is not None

    @property
    def ports(self) -> tuple[Port, ...]:
        return self.backend.monitor.ports(self.instance)

    @property
    def fault(self) -> str | None:
        return self.backoff.fault or self.read_backoff.fault

    @property
    def notes(self) -> tuple[str, ...]:
        notes = [*self.instance.notes, *self.terms.notes, self.pin_refusal]
        if view := self.ledger.view or self.decided_on:
            asked = view.owner_limits.reservation_bytes, self.terms.resources[MEMORY].minimum
            if max(asked) > view.limits.parent_reservation_bytes:
                notes.append(_UNPROTECTED)
        return tuple(filter(None, notes))

    @property
    def weight_reason(self) -> str:
        causes = [f"class {CLASSES[self.rank]}"] * (self.rank != STANDARD)
        causes += ["favoured for staying under its fair part"] * self.standing.favoured
        if causes or self.weight == 1:
            return ", ".join(causes) or "as its owner set it"
        return "to win its min" if self.weight > 1 else "giving way to busy higher classes"

    def reweigh(self, weight: float) -> None:
        before, self.weight = self.weight, weight
        if weight != before and log.isEnabledFor(logging.DEBUG):
            fields = {"instance": self.instance.name, "weight": f"{before:.3g}->{weight:.3g}"}
            log.debug("change", extra=fields | {"reason": self.weight_reason})

    def attempt(self, call: Callable[[], object], reading: bool = False) -> None:
        """Run an engine call, keeping whatever goes wrong to this instance."""
        backoff = self.read_backoff if reading else self.backoff
        try:
            call()
        except (GoneError, DeferredError):
            return  # the monitor will notice the one, and a later tick retry the other
        except EvrmError as error:
            backoff.failed(str(error), time.monotonic())
        except Exception as error:
            if not backoff.fault:
                log.exception("unexpected failure", extra={"instance": self.instance.name})
            backoff.failed(f"unexpected failure: {error!r}", time.monotonic())
        else:
            backoff.succeeded()

    def restore(self) -> None:
        self.left_different = self.ledger.restore()
        if self.left_different:
            raise EvrmError("; ".join(self.left_different))
