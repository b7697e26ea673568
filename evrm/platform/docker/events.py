"""Following an engine's events on a thread that outlives any failure."""

import contextlib
import logging
import threading
from collections.abc import Callable, Mapping
from typing import Any

from evrm.core.errors import EvrmError
from evrm.platform.docker.client import engine_errors, engine_name

log = logging.getLogger(__name__)

REMOVALS = ("destroy", "remove")  # Docker's word, and Podman's
_RETRY_S = 0.5


class EventStream:
    """`catch_up` runs after each subscription, so that nothing falls between it and the events."""

    def __init__(
        self,
        client: Any,
        url: str,
        filters: Mapping[str, list[str]],
        handle: Callable[[dict[str, Any]], None],
        catch_up: Callable[[], None],
    ) -> None:
        self._client, self._url, self._filters = client, url, filters
        self._handle, self._catch_up = handle, catch_up
        self._events: Any = None
        self._closed = threading.Event()
        self.fault: str | None = None

    def subscribe(self) -> None:
        """The thread does this itself, unless a caller who wants the error does it first."""
        try:
            with engine_errors(self._url):
                self._events = self._client.events(decode=True, filters=dict(self._filters))
                self._catch_up()
        except BaseException:
            self._unsubscribe()
            raise

    def start(self) -> None:
        threading.Thread(target=self._follow, name="docker-events", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self._unsubscribe()

    def _follow(self) -> None:
        while not self._closed.is_set():
            try:
                if self._events is None:
                    self.subscribe()
                self.fault = None
                with engine_errors(self._url):
                    for event in () if self._closed.is_set() else self._events:
                        self._handle(event)
            except EvrmError as error:
                self.fault = str(error)
            except Exception as error:
                if not (self.fault or self._closed.is_set()):
                    log.exception("unexpected failure")
                self.fault = f"cannot follow {engine_name(self._url)}'s events: {error!r}; retrying"
            self._unsubscribe()
            self._closed.wait(_RETRY_S)

    def _unsubscribe(self) -> None:
        events, self._events = self._events, None
        with contextlib.suppress(Exception):  # the stream may be broken in any way by now
            events.close()
