"""Telling systemd how we are (sd_notify). Without it, this does nothing."""

import contextlib
import os
import socket

_MORE_TIME_US = 90_000_000


def notify(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as to:
            to.setblocking(False)
            to.sendto(message.encode(), "\0" + address[1:] if address[0] == "@" else address)


def ask_for_time() -> None:
    """A stop or a restart is making progress. This never shortens a time-out."""
    notify(f"WATCHDOG=1\nEXTEND_TIMEOUT_USEC={_MORE_TIME_US}")
