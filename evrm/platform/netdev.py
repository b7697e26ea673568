"""Network devices: their byte counters, and which of them belong to an instance."""

import functools
import os
import re
import socket
from collections.abc import Mapping
from pathlib import Path

from evrm.core.contracts import Port
from evrm.core.errors import EngineError, GoneError

_ENGINE_NAMES = re.compile(r"(eth|net)\d+")  # Docker, Podman and CNI; Multus


def read_devices(path: Path | str) -> Mapping[str, tuple[int, int]]:
    """Bytes (received, sent) per device in a /proc/net/dev file, without the loopback device.

    Raises OSError if the file cannot be read. A line that makes no sense is left out.
    """
    fd = os.open(path, os.O_RDONLY)  # a file object costs as much as the read
    try:
        return _parse_devices(b"".join(iter(lambda: os.read(fd, 65536), b"")))
    finally:
        os.close(fd)


@functools.lru_cache(maxsize=512)  # a quiet instance's text stays the same
def _parse_devices(text: bytes) -> Mapping[str, tuple[int, int]]:
    devices, lines = {}, text.split(b"\n")[2:]
    # A tenant names its own devices, with nearly any bytes.
    for line in lines:
        label, _, rest = line.rpartition(b":")
        name, counters = os.fsdecode(label.strip()), rest.split()
        if name not in ("", "lo") and len(counters) == 16 and all(map(bytes.isdigit, counters)):
            devices[name] = (int(counters[0]), int(counters[8]))
    return devices


def namespace_traffic(pid: int, proc: Path | str = "/proc") -> tuple[int, int]:
    """Bytes (received, sent) that have entered and left the network namespace of process `pid`.

    Tunnels, bridges and other devices on top of its uplinks carry the same bytes again, and are
    left out. It costs one file read until the devices change. Raises OSError if `pid` has ended.
    """
    devices = read_devices(f"{proc}/{pid}/net/dev")
    names = tuple(name for name, counters in devices.items() if any(counters))
    if len(names) > 1:
        names = _uplink_names(pid, names)
    return sum(devices[name][0] for name in names), sum(devices[name][1] for name in names)


@functools.lru_cache(maxsize=8192)
def _uplink_names(pid: int, names: tuple[str, ...]) -> tuple[str, ...]:
    from evrm.platform.netlink import uplinks_of

    try:
        uplinks = uplinks_of(pid)
    except (EngineError, GoneError):
        uplinks = {}
    # The kernel tells nothing without CAP_NET_ADMIN, or of a rootless engine's namespaces.
    return (
        tuple(name for name in names if name in uplinks)
        or tuple(filter(_ENGINE_NAMES.fullmatch, names))
        or names[:1]
    )


def port_by_name(name: str) -> Port:
    """The device of that name in our network namespace, such as a guest's tap."""
    try:
        return Port(name, socket.if_nametoindex(name))
    except OSError:
        raise GoneError(f"network device {name} does not exist") from None
