"""The devices that EVRM divides itself."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from evrm.config.schema import Config
from evrm.core.contracts import Backend, Capabilities, Entry, Instance
from evrm.core.devices import Device
from evrm.core.resources import NET_IN, NET_OUT, Resource


@dataclass(frozen=True, eq=False)
class DeviceSpec:
    # The kernel's own records say what to undo, so the journal only says that there is something.
    entry: Entry
    find_resources: Callable[[], tuple[Resource, ...]]  # asked once, when the daemon starts
    serves: Callable[[Capabilities], bool]
    refusal: Callable[[Backend, Instance], str | None]
    settings: Callable[[Config], object]  # None if it is not divided; a change opens it anew
    open: Callable[[Config], Device]
    undo: Callable[[], None]  # whatever a daemon has left in the kernel


def _open_tc(config: Config) -> Device:
    from evrm.executor.tc.device import Bandwidth

    return Bandwidth(config.pool)


def _undo_tc() -> None:
    from evrm.executor.tc.shaper import ShaperBusyError, remove_all

    with contextlib.suppress(ShaperBusyError):  # a live shaper has cleared it already
        remove_all()


def _without_port(backend: Backend, instance: Instance) -> str | None:
    return None if backend.monitor.ports(instance) else "observed only: it has no device of its own"


DEVICES = (
    DeviceSpec(
        entry=Entry("tc", "", "shaper", "bandwidth shaping", {}),
        find_resources=lambda: (NET_IN, NET_OUT),
        serves=lambda can: can.ports,
        refusal=_without_port,
        settings=lambda config: config.pool.exempt_networks if config.pool.net else None,
        open=_open_tc,
        undo=_undo_tc,
    ),
)
