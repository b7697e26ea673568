"""Asking the kernel about network devices. Its library takes 10 MiB, so import this late."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pyroute2 import IPRoute, NetlinkError
from pyroute2.netlink import NLM_F_DUMP, NLM_F_REQUEST
from pyroute2.netlink.exceptions import NetlinkDumpInterrupted
from pyroute2.netlink.rtnl import RTM_GETLINK
from pyroute2.netlink.rtnl.ifinfmsg import IFF_LOOPBACK, ifinfmsg

from evrm.core.contracts import Port
from evrm.core.errors import EngineError, GoneError

_NO_NAMESPACE_ID = 0xFFFFFFFF


def host_veths(pid: int) -> list[Port]:
    """Our ends of the veth pairs that lead into the network namespace of process `pid`.

    Empty for host, none, macvlan and ipvlan networking. Processes that share a namespace share
    its ports. This costs milliseconds, so ask when an instance or its devices change.
    """
    uplinks = uplinks_of(pid)
    bypasses = tuple(name for name, port in uplinks.items() if port is None)
    ports = [Port(port.name, port.index, bypasses) for port in uplinks.values() if port]
    return sorted(ports, key=lambda port: port.index)


def uplinks_of(pid: int) -> dict[str, Port | None]:
    """The devices by which traffic leaves a process's namespace, and our end of each, if any."""
    with netlink_errors(f"find the network devices of process {pid}"):
        try:
            if Path(f"/proc/{pid}/ns/net").samefile("/proc/thread-self/ns/net"):
                return {}
        except (FileNotFoundError, ProcessLookupError):
            raise GoneError(f"process {pid} has ended") from None
        with open_route() as route:
            # The kernel numbers a namespace as soon as a device of ours has a peer in it.
            namespace_id = route.get_netnsid(pid=pid)["nsid"]
            if namespace_id == _NO_NAMESPACE_ID:
                return {}
            return {
                link.get("IFLA_IFNAME"): port
                for link in _links(route, namespace_id)
                if (port := _peer(route, link, namespace_id)) or _leads_out(route, link)
            }


def _links(route: IPRoute, namespace_id: int, index: int = 0) -> list[Any]:
    """Another namespace's devices, or the one with this index."""
    request = ifinfmsg()
    request["index"], request["attrs"] = index, [("IFLA_IF_NETNSID", namespace_id)]
    flags = NLM_F_REQUEST | (0 if index else NLM_F_DUMP)
    return list(route.nlm_request(request, RTM_GETLINK, flags))


def _leads_out(route: IPRoute, link: Any) -> bool:
    """Whether a device that has no peer of ours is an uplink all the same."""
    kind, far_namespace_id = link_kind(link), link.get("IFLA_LINK_NETNSID")
    if far_namespace_id is None:
        return kind is None and not link["flags"] & IFF_LOOPBACK  # hardware
    if kind != "veth":
        return True  # such as a macvlan on the host's card
    # A veth leads out to a bridge, as in an overlay network. One to a nested container does not.
    if not link.get("IFLA_MASTER"):
        with contextlib.suppress(NetlinkError):  # the far end has just gone
            (far,) = _links(route, far_namespace_id, link.get("IFLA_LINK", link["index"]))
            return bool(far.get("IFLA_MASTER"))
    return False


def _peer(route: IPRoute, inner: Any, namespace_id: int) -> Port | None:
    if link_kind(inner) != "veth":
        return None
    # An index means nothing outside its namespace, so our end must point back.
    outer = find_link(route, index=inner.get("IFLA_LINK", inner["index"]))
    if (
        outer is not None
        and link_kind(outer) == "veth"
        and outer.get("IFLA_LINK_NETNSID") == namespace_id
        and outer.get("IFLA_LINK", outer["index"]) == inner["index"]
    ):
        return Port(outer.get("IFLA_IFNAME"), outer["index"])
    return None


def open_route() -> IPRoute:
    """A netlink connection to the calling thread's network namespace."""
    route = IPRoute()
    route.status["nlm_generator"] = False  # `nlm_request` reads this, and IPRoute leaves it unset
    return route


def find_link(route: IPRoute, **which: int | str) -> Any:
    """The kernel's record of the device with this `index` or `ifname`, or None."""
    try:
        return route.link("get", **which)[0]
    except NetlinkError as error:
        if error.code == errno.ENODEV:
            return None
        raise


def link_kind(link: Any) -> str | None:
    kind: str | None = link.get(("IFLA_LINKINFO", "IFLA_INFO_KIND"))
    return kind


@contextlib.contextmanager
def netlink_errors(doing: str) -> Iterator[None]:
    """Turn the kernel's refusals into EVRM's errors."""
    try:
        yield
    except NetlinkDumpInterrupted:
        raise EngineError(f"cannot {doing}: the devices changed meanwhile; try again") from None
    except (NetlinkError, OSError) as error:
        code = error.code if isinstance(error, NetlinkError) else error.errno or errno.EIO
        message = f"cannot {doing}: {os.strerror(code).lower()}"
        if code in (errno.ENODEV, errno.ESRCH):
            raise GoneError(message) from error
        if code in (errno.EPERM, errno.EACCES):
            message += "; run as root"
        raise EngineError(message) from error
