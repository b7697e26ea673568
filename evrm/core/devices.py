"""What the loop asks of a device that it divides past the engines, such as the network card."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

from evrm.core.contracts import Instance, Monitor, ResourceTerms, Sample
from evrm.core.resources import Resource


@dataclass(frozen=True)
class Tenant:
    """One instance, and what it should have. A resource that is left alone has no ceiling."""

    instance: Instance
    monitor: Monitor
    rank: int
    share: Mapping[Resource, float]
    ceiling: Mapping[Resource, float]
    on_hold: bool  # keep what it has
    terms: Mapping[Resource, ResourceTerms]
    pressure: Mapping[Resource, float]
    memory_room_bytes: float  # how much more memory its limit and the host allow


class Report(NamedTuple):
    """What a device says of one instance."""

    refusals: Mapping[Resource, str] = MappingProxyType({})  # why it is left alone
    not_in_force: Mapping[Resource, str] = MappingProxyType({})  # why its amounts do not hold
    notes: tuple[str, ...] = ()


class Device(ABC):
    """It serves the instances of every backend, and names them by their keys.

    The loop reads its mappings from another thread, and no call but `close` may wait.
    """

    samples: Mapping[str, Sample]  # its `used` and `stall_s`, where the device counts them itself
    pool: Mapping[Resource, float] = MappingProxyType({})  # unless the operator gives one

    @property
    @abstractmethod
    def faults(self) -> Mapping[str, str]:
        """Lasting faults that concern the whole host, by subject."""

    @abstractmethod
    def report(self, key: str) -> Report: ...

    @abstractmethod
    def submit(self, pool: Mapping[Resource, float], tenants: Mapping[str, Tenant]) -> None:
        """Bring these amounts into force, and let go of instances that are not among them."""

    @abstractmethod
    def close(self, keep: bool = False) -> None:
        """`keep` leaves the limits in place for a successor."""
