"""Each observer runs on a thread of its own, since managing matters more than watching."""

import logging
import threading
from queue import SimpleQueue

from evrm.core.faults import Faults
from evrm.core.snapshot import Observer, Snapshot

log = logging.getLogger(__name__)

_MOST_WAITING_TICKS = 30
_CLOSE_S = 5.0


class Relay:
    """Passes ticks on, and drops them while the observer hangs, as on a disk that has stalled."""

    def __init__(self, observer: Observer) -> None:
        self._observer, self.name = observer, type(observer).__name__.lower()
        self._waiting: SimpleQueue[Snapshot | None] = SimpleQueue()
        self._faults = Faults()
        self._thread = threading.Thread(target=self._pass_on, name=self.name, daemon=True)
        self._thread.start()

    @property
    def fault(self) -> str | None:
        return self._faults.current.get(self.name)

    def on_tick(self, snapshot: Snapshot) -> None:
        if self._thread.is_alive() and self._waiting.qsize() < _MOST_WAITING_TICKS:
            self._waiting.put(snapshot)
            self._faults.update({})
        else:
            text = f"the {self.name} has stalled or failed, and misses ticks; managing goes on"
            self._faults.update({self.name: text})

    def close(self) -> None:
        self._waiting.put(None)
        self._thread.join(_CLOSE_S)

    def _pass_on(self) -> None:
        try:
            while snapshot := self._waiting.get():
                self._observer.on_tick(snapshot)
        except Exception:
            log.exception("an observer failed and is switched off")
        finally:
            self._observer.close()
