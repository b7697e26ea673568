"""A standard error that never makes its writer wait, even as a full pipe that nobody reads."""

import atexit
import io
import logging
import os
import select
import sys
import threading
from collections import deque

log = logging.getLogger(__name__)

_MOST_WAITING_BYTES = 256 * 1024
_DRAIN_S = 2.0


class Stream(io.TextIOBase):
    """A thread does the writing. What finds no room is dropped, and counted in a later line.

    Setting O_NONBLOCK instead would also set it for every process that shares the descriptor.
    """

    def __init__(self, fd: int, encoding: str) -> None:
        self._fd, self._encoding = fd, encoding
        self._changed = threading.Condition()
        self._waiting: deque[bytes] = deque()
        self._waiting_bytes = self._dropped_lines = 0
        threading.Thread(target=self._pass_on, name="stderr", daemon=True).start()

    def write(self, text: str) -> int:
        data = text.encode(self._encoding, "backslashreplace")
        with self._changed:
            if self._waiting_bytes < _MOST_WAITING_BYTES:
                self._waiting.append(data)
                self._waiting_bytes += len(data)
                self._changed.notify_all()
            else:
                self._dropped_lines += data.count(b"\n")
        return len(text)

    def drain(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._waiting, _DRAIN_S)

    def _pass_on(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                data = self._waiting[0]
            written = self._send(data)
            with self._changed:
                self._dropped_lines += 0 if written else data.count(b"\n")
                self._waiting_bytes -= len(data)
                caught_up = written and len(self._waiting) == 1
                dropped = self._dropped_lines if caught_up else 0
                self._dropped_lines -= dropped
            if dropped:
                log.error(
                    "log lines were dropped while standard error was full", extra={"count": dropped}
                )
            with self._changed:
                self._waiting.popleft()
                self._changed.notify_all()

    def _send(self, data: bytes) -> bool:
        try:
            while data:
                select.select([], [self._fd], [])  # it may have been given to us non-blocking
                data = data[os.write(self._fd, data) :]
        except OSError:
            return False
        return True


def never_block() -> None:
    """For the rest of the process: logs, warnings, tracebacks and its last words."""
    if sys.stderr:
        sys.stderr = Stream(sys.stderr.fileno(), sys.stderr.encoding)
        atexit.register(drain)


def drain() -> None:
    """Give what waits a moment to be written."""
    if isinstance(sys.stderr, Stream):
        sys.stderr.drain()
