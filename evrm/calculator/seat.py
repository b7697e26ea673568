"""What the calculator keeps for one instance, beside its arrays."""

import math
from dataclasses import dataclass, field

from evrm.calculator.raises import Raises
from evrm.calculator.standing import Standing
from evrm.core.observation import Figures, Observation
from evrm.core.resources import CLASSES, CPU, STANDARD, Resource


@dataclass(eq=False, slots=True)
class Seat:
    seen: Observation  # at the last tick
    glanced: Figures | None = None  # at the guard's last look
    standing: Standing = field(default_factory=Standing)
    raises: Raises = field(default_factory=Raises)  # of its balloon
    reasons: dict[Resource, str] = field(default_factory=dict)  # for the last change of each
    targeted: tuple[Resource, ...] = ()  # those that have had fresh figures, and so a target
    rank: int = STANDARD  # its class, or `latency` if pinning was refused
    cpus: tuple[int, ...] | None = None
    pin_refusal: str | None = None
    weight: float = 1.0  # CPU weight as a multiple of its owner's
    needs_quota: bool = True  # False where weights alone divide the CPUs
    beyond_help: bool = False  # no CPU that the guard could give before the next tick would help

    @property
    def used_cores(self) -> float:
        cores = self.seen.figures.usage[CPU]
        return 0.0 if math.isnan(cores) else cores

    @property
    def weight_reason(self) -> str:
        causes = [f"class {CLASSES[self.rank]}"] * (self.rank != STANDARD)
        causes += ["favoured for staying under its fair part"] * self.standing.favoured
        if causes or self.weight == 1:
            return ", ".join(causes) or "as its owner set it"
        return "to win its min" if self.weight > 1 else "giving way to busy higher classes"
