import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evrm.core.contracts import Port
from evrm.core.errors import GoneError
from evrm.core.resources import NET_IN
from evrm.platform.netdev import Traffic, port_by_name, read_devices
from evrm.platform.netlink import host_veths

HEADER = b"Inter-|   Receive  |  Transmit\n face |bytes    packets|bytes    packets\n"


def line(name, received, sent, gap=b" "):
    return b"%6s:%s%d 1 0 0 0 0 0 0 %d 2 0 0 0 0 0 0\n" % (name, gap, received, sent)


def test_counters_are_read_with_or_without_a_space_and_lo_is_left_out(tmp_path):
    path = tmp_path / "dev"
    lines = [line(b"lo", 5, 5), line(b"eth0", 10, 20), line(b"eth1", 2**63, 7, gap=b"")]
    path.write_bytes(HEADER + b"".join(lines))
    assert read_devices(path) == {"eth0": (10, 20), "eth1": (2**63, 7)}


@given(st.binary(max_size=200))
def test_a_strange_line_does_not_hide_the_others(tmp_path_factory, noise):
    path = tmp_path_factory.getbasetemp() / "dev"
    path.write_bytes(HEADER + noise + b"\n" + line(b"\xff\x1c", 1, 2) + line(b"eth0", 3, 4))
    devices = read_devices(path)
    assert devices["eth0"] == (3, 4)
    assert devices[os.fsdecode(b"\xff\x1c")] == (1, 2)


def test_ports_are_found_by_name():
    assert port_by_name("lo") == Port("lo", 1)
    with pytest.raises(GoneError, match="no-such-tap"):
        port_by_name("no-such-tap")


def test_a_process_on_our_own_network_has_no_ports():
    assert host_veths(os.getpid()) == []


def test_a_process_that_has_ended_is_gone():
    with pytest.raises(GoneError):
        host_veths(2**22 + 1)  # above the kernel's highest process number


def test_traffic_is_read_whenever_it_runs_or_was_talking_and_else_every_fifth_time(monkeypatch):
    counter = [0]
    monkeypatch.setattr("evrm.platform.netdev.namespace_traffic", lambda *_: (counter[0], 0))
    traffic = Traffic(1, Path("/proc"))

    def seen(received, cpu_s):
        counter[0] = received
        return traffic.read(cpu_s)[NET_IN]

    assert [seen(received, 0) for received in (1, 2, 3, 3)] == [1, 2, 3, 3]
    assert [seen(received, 0) for received in range(4, 10)] == [3, 3, 3, 3, 8, 9]
    assert [seen(9, 0), seen(10, 0.001)] == [9, 10]
