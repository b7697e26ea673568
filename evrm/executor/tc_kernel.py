"""EVRM's traffic-control objects in the kernel: how each is made, recognised and removed.

Each carries a mark from the call that creates it: an IFB device has a fixed hardware address, and
a port's clsact qdisc has fixed shared-block numbers. So no crash can leave one that is not
recognisable, and nothing has to be journalled.
"""

import contextlib
import errno
import socket
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network
from typing import Any

from pyroute2 import NetlinkError
from pyroute2.netlink import (
    NLM_F_ACK,
    NLM_F_CREATE,
    NLM_F_DUMP,
    NLM_F_ECHO,
    NLM_F_EXCL,
    NLM_F_REQUEST,
    nlmsg,
    rtnl,
)
from pyroute2.netlink.rtnl.ifinfmsg import IFF_UP
from pyroute2.netlink.rtnl.tcmsg import cls_u32, tcmsg

from evrm.errors import EngineError
from evrm.monitor.netdev import Port, find_link, link_kind, open_route

Network = IPv4Network | IPv6Network

POOL = 1  # the root class's number; instances have the numbers above it
MAX_PORTS = 0xFFE  # a u32 table has 0xFFF entries, and the last is taken
MIN_RATE = 1000  # bytes a second; HTB cannot express "nothing"

_TREE = 0x10000  # the HTB qdisc, 1:
_PORT_TABLE = 0x80000000  # the first u32 table of a qdisc, 800:
_PORT_PRIORITY = 10  # after the exemptions, whose priority is their IP version
_BY_BLOCK = -1  # in place of a device's index: "the parent is a block number"
_ETH_P_ALL, _ETH_P = 0x0003, {4: 0x0800, 6: 0x86DD}
_EVERYTHING = ["0x0/0x0+0"]
# HTB gives a class one packet a turn when packets exceed the quantum, and offloads make them
# 64 KiB. A smaller quantum would favour the sender with the larger packets.
_QUANTUM_BYTES = 65536
_BURST_S = 0.01  # rides out a late timer on a busy host
_MIN_BURST_BYTES = 3028
_LEAF_QUEUES: dict[str, dict[str, int]] = {
    "fq_codel": {},
    "sfq": {"perturb": 10},
    "pfifo": {"limit": 128},
}


@dataclass(frozen=True)
class Direction:
    device: str
    number: int
    remote_offset: dict[int, int]  # of the far end's address in the header, by IP version

    @property
    def address(self) -> str:
        return f"02:65:76:72:6d:{self.number:02x}"  # "evrm"

    @property
    def block(self) -> int:
        return 0x65767200 + self.number


IN = Direction("evrm-in", 1, {4: 12, 6: 8})
OUT = Direction("evrm-out", 2, {4: 16, 6: 24})
PROBE = Direction("evrm-probe", 3, IN.remote_offset)


@dataclass(frozen=True)
class Rates:
    """An HTB class's settings, in bytes a second. A lower rank borrows first."""

    share: int
    ceiling: int
    rank: int = 0


class _QdiscMessage(nlmsg):  # type: ignore[misc]
    """Just a qdisc's kind and shared blocks. pyroute2's own message does not know the blocks."""

    prefix = "TCA_"
    fields = tcmsg.fields
    nla_map = (
        (1, "TCA_KIND", "asciiz"),
        (13, "TCA_INGRESS_BLOCK", "uint32"),
        (14, "TCA_EGRESS_BLOCK", "uint32"),
    )


@contextlib.contextmanager
def _ignoring(*codes: int) -> Iterator[None]:
    try:
        yield
    except NetlinkError as error:
        if error.code not in codes:
            raise


class Kernel:
    """A netlink connection. Its calls raise pyroute2's errors."""

    def __init__(self) -> None:
        self.route = open_route()
        marshal = self.route.marshal
        marshal.msg_map = {**marshal.msg_map, rtnl.RTM_NEWQDISC: _QdiscMessage}

    def close(self) -> None:
        self.route.close()

    def request(self, kind: int, flags: int, **fields: Any) -> list[Any]:
        message = _QdiscMessage() if kind == rtnl.RTM_NEWQDISC else tcmsg()
        message.update(fields)
        return list(self.route.nlm_request(message, kind, NLM_F_REQUEST | flags))

    def create(self, kind: int, **fields: Any) -> None:
        self.request(kind, NLM_F_ACK | NLM_F_CREATE | NLM_F_EXCL, **fields)

    def add_filter(
        self,
        index: int,
        parent: int,
        priority: int,
        *,
        handle: int = 0,
        protocol: int = _ETH_P_ALL,
        from_device: str | None = None,
        **u32: Any,
    ) -> None:
        options = cls_u32.get_parameters({"keys": _EVERYTHING, "target": _TREE, **u32})
        if from_device:
            options["attrs"].append(["TCA_U32_INDEV", from_device.encode() + b"\0"])
        self.create(
            rtnl.RTM_NEWTFILTER,
            index=index,
            parent=parent,
            handle=handle,
            info=priority << 16 | socket.htons(protocol),
            attrs=[("TCA_KIND", "u32"), ("TCA_OPTIONS", options)],
        )

    def _qdisc(self, index: int, parent: int) -> Any:
        with _ignoring(errno.ENOENT, errno.EINVAL):
            flags = NLM_F_ECHO | NLM_F_ACK
            for reply in self.request(rtnl.RTM_GETQDISC, flags, index=index, parent=parent):
                if reply.get("TCA_KIND"):
                    return reply
        return None

    def foreign_qdisc(self, index: int) -> str | None:
        """The kind of a qdisc that somebody else put on the device."""
        hook = self._qdisc(index, rtnl.TC_H_CLSACT)
        if hook and not _is_our_hook(hook):
            return str(hook.get("TCA_KIND"))
        # The kernel's default has no handle. libvirt gives each tap "noqueue", which does nothing.
        root = self._qdisc(index, rtnl.TC_H_ROOT)
        if root and root["handle"] and root.get("TCA_KIND") != "noqueue":
            return str(root.get("TCA_KIND"))
        return None

    def is_hooked(self, index: int) -> bool:
        hook = self._qdisc(index, rtnl.TC_H_CLSACT)
        return bool(hook) and _is_our_hook(hook)

    def hook(self, index: int, *, sent: Direction, received: Direction | None = None) -> None:
        """Join a device to the filter blocks for what it sends and what it receives."""
        attrs = [("TCA_KIND", "clsact"), ("TCA_EGRESS_BLOCK", sent.block)]
        if received:
            attrs.append(("TCA_INGRESS_BLOCK", received.block))
        self.create(
            rtnl.RTM_NEWQDISC, index=index, parent=rtnl.TC_H_CLSACT, handle=0xFFFF0000, attrs=attrs
        )

    def unhook(self, index: int) -> None:
        with _ignoring(errno.ENODEV, errno.ENOENT):
            if self.is_hooked(index):
                self.request(
                    rtnl.RTM_DELQDISC,
                    NLM_F_ACK,
                    index=index,
                    parent=rtnl.TC_H_CLSACT,
                    attrs=[("TCA_KIND", "clsact")],
                )

    def own_device(self, direction: Direction) -> Any:
        link = find_link(self.route, ifname=direction.device)
        if link and link_kind(link) == "ifb" and link.get("IFLA_ADDRESS") == direction.address:
            return link
        return None

    def remove_device(self, direction: Direction) -> bool:
        link = self.own_device(direction)
        if link:
            self.route.link("del", index=link["index"])
        return bool(link)

    def _hooked(self) -> list[int]:
        qdiscs = self.request(rtnl.RTM_GETQDISC, NLM_F_DUMP)
        return [qdisc["index"] for qdisc in qdiscs if _is_our_hook(qdisc)]

    def sweep(self) -> int:
        """Remove everything of EVRM's, and count it."""
        # Hooks first: a redirect to a missing device drops every packet. Look again afterwards,
        # since a listing skips entries when devices vanish under it.
        removed = 0
        for _ in range(5):
            hooked = self._hooked()
            if not hooked:
                return removed + sum(self.remove_device(each) for each in (IN, OUT, PROBE))
            for index in hooked:
                self.unhook(index)
            removed += len(hooked)
        raise EngineError("EVRM's qdiscs keep coming back; stop whatever adds them and try again")


class Tree:
    """One direction's IFB device, with an HTB class for the pool and one below it per instance."""

    def __init__(self, kernel: Kernel, direction: Direction, exempt: Sequence[Network]) -> None:
        self._kernel, self._route, self._direction = kernel, kernel.route, direction
        if find_link(self._route, ifname=direction.device):
            raise EngineError(f"the device {direction.device} is not EVRM's; rename or remove it")
        self._route.link(
            "add", ifname=direction.device, kind="ifb", address=direction.address, txqlen=1000
        )
        self.index: int = self._route.link("get", ifname=direction.device)[0]["index"]
        self._leaf_queues = list(_LEAF_QUEUES)
        # Whatever is sent to the qdisc itself, rather than to a class, passes unshaped.
        self._route.tc("add", "htb", self.index, _TREE, default=0)
        # This entry keeps the table of ports, and its number, while no port is attached.
        kernel.add_filter(self.index, _TREE, _PORT_PRIORITY, handle=_PORT_TABLE | 0xFFF)
        for network in exempt:
            keys = _address_keys(network, direction.remote_offset[network.version])
            protocol = _ETH_P[network.version]
            kernel.add_filter(self.index, _TREE, network.version, protocol=protocol, keys=keys)
        self._route.link("set", index=self.index, state="up")

    def is_up(self) -> bool:
        link = self._kernel.own_device(self._direction)
        return bool(link and link["index"] == self.index and link["flags"] & IFF_UP)

    def redirect(self) -> None:
        """Send the hooked ports' packets here. The block and its filter go with the last hook."""
        action = {"kind": "mirred", "direction": "egress", "action": "redirect"}
        block = self._direction.block
        if not self._kernel.request(rtnl.RTM_GETTFILTER, NLM_F_DUMP, index=_BY_BLOCK, parent=block):
            self._kernel.add_filter(_BY_BLOCK, block, 1, action={**action, "ifindex": self.index})

    def write_class(self, number: int, rates: Rates) -> None:
        """Create or change a class, and check what the kernel then holds."""
        self._route.tc(
            "replace-class",
            "htb",
            self.index,
            _TREE | number,
            parent=_TREE if number == POOL else _TREE | POOL,
            rate=rates.share,
            ceil=rates.ceiling,
            prio=rates.rank,
            burst=max(_MIN_BURST_BYTES, int(rates.share * _BURST_S)),
            cburst=max(_MIN_BURST_BYTES, int(rates.ceiling * _BURST_S)),
            quantum=_QUANTUM_BYTES,
        )
        reply = self._kernel.request(
            rtnl.RTM_GETTCLASS, NLM_F_ECHO | NLM_F_ACK, index=self.index, handle=_TREE | number
        )
        if (held := _rates(reply[0])) != rates:
            raise EngineError(f"{self._direction.device} holds {held} after a write of {rates}")

    def add_leaf_queue(self, number: int) -> None:
        """Give a class the fairest queue that this kernel has."""
        while True:
            kind = self._leaf_queues[0]
            try:
                self._route.tc("add", kind, self.index, parent=_TREE | number, **_LEAF_QUEUES[kind])
                return
            except NetlinkError as error:
                if error.code != errno.ENOENT or len(self._leaf_queues) == 1:
                    raise
                del self._leaf_queues[0]

    def remove_class(self, number: int) -> None:
        with _ignoring(errno.ENOENT, errno.ENODEV):
            self._kernel.request(
                rtnl.RTM_DELTCLASS, NLM_F_ACK, index=self.index, handle=_TREE | number
            )

    def classes(self) -> dict[int, tuple[Rates, int]]:
        """Each class's settings and the bytes that it has sent."""
        return {
            reply["handle"] & 0xFFFF: (_rates(reply), reply.get("TCA_STATS")["bytes"])
            for reply in self._route.get_classes(self.index)
            if reply.get("TCA_KIND") == "htb"  # a fair queue lists its flows as classes
        }

    def add_port(self, entry: int, port: Port, number: int) -> None:
        """Classify by device, not by address: a tenant can choose its addresses."""
        self._kernel.add_filter(
            self.index,
            _TREE,
            _PORT_PRIORITY,
            handle=_PORT_TABLE | entry,
            from_device=port.name,
            target=_TREE | number,
        )

    def remove_port(self, entry: int) -> None:
        with _ignoring(errno.ENOENT, errno.ENODEV):
            self._kernel.request(
                rtnl.RTM_DELTFILTER,
                NLM_F_ACK,
                index=self.index,
                parent=_TREE,
                handle=_PORT_TABLE | entry,
                info=_PORT_PRIORITY << 16,
            )


def _is_our_hook(qdisc: Any) -> bool:
    return (qdisc.get("TCA_EGRESS_BLOCK"), qdisc.get("TCA_INGRESS_BLOCK")) == (IN.block, OUT.block)


def _rates(reply: Any) -> Rates:
    options = reply.get("TCA_OPTIONS")
    parameters = options.get("TCA_HTB_PARMS")
    return Rates(
        share=options.get("TCA_HTB_RATE64") or parameters["rate"],
        ceiling=options.get("TCA_HTB_CEIL64") or parameters["ceil"],
        rank=parameters["prio"],
    )


def _address_keys(network: Network, offset: int) -> list[str]:
    address, mask = network.network_address.packed, network.netmask.packed
    keys = [
        f"0x{address[at : at + 4].hex()}/0x{mask[at : at + 4].hex()}+{offset + at}"
        for at in range(0, len(address), 4)
        if mask[at]
    ]
    return keys or _EVERYTHING
