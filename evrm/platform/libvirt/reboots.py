"""Reboots inside QEMU. The process and the guest's id stay, so only an event tells of them."""

import contextlib
import functools
import threading
import time

import libvirt

from evrm.core.errors import EngineError
from evrm.platform.libvirt.link import Connection, Domain, Link, close_all, guest_id

_DEADLINE_S = 2.0


@functools.cache
def _start_event_loop() -> None:
    """There is one for the process. Later connections need it for keep-alives, so it never ends."""

    def run() -> None:
        while True:
            try:
                libvirt.virEventRunDefaultImpl()
            except libvirt.libvirtError:
                time.sleep(0.1)

    libvirt.virEventRegisterDefaultImpl()
    threading.Thread(target=run, name="libvirt-events", daemon=True).start()


class Reboots:
    def __init__(self, link: Link) -> None:
        _start_event_loop()
        self._link = link
        self._subscription: tuple[Connection, int] | None = None
        self._heard_at_s: dict[str, float] = {}

    def listen(self) -> None:
        """Subscribe, unless that still stands. After a failure the next call tries again."""
        if not (self._subscription and self._subscription[0].isAlive()):
            self.close()
            with contextlib.suppress(EngineError):
                self._link.call(lambda _: self._subscribe(), _DEADLINE_S, "reboots")

    def take(self) -> dict[str, float]:
        """The Unix time of each guest's last reset since the call before."""
        return {id: self._heard_at_s.pop(id) for id in list(self._heard_at_s)}

    def close(self) -> None:
        subscription, self._subscription = self._subscription, None
        if subscription:
            connection, number = subscription
            close_all([connection], lambda: connection.domainEventDeregisterAny(number))

    def _subscribe(self) -> None:
        connection, kind = libvirt.open(self._link.url), libvirt.VIR_DOMAIN_EVENT_ID_REBOOT
        self._subscription = (
            connection,
            connection.domainEventRegisterAny(None, kind, self._note, None),
        )

    def _note(self, connection: Connection, domain: Domain, _: None) -> None:
        self._heard_at_s[guest_id(domain)] = time.time()
