"""The libvirt backend on what emulated guests cannot show: other hardware, guests and faults."""

import math
import threading
import time

import pytest

from evrm.core.contracts import Limits, View

pytest.importorskip("libvirt")

import libvirt

from evrm.config.libvirt import LibvirtConfig
from evrm.core.contracts import Instance, Target
from evrm.core.errors import EngineError
from evrm.core.resources import CPU, GIB, MEMORY, MIB
from evrm.executor.libvirt import cpu as libvirt_cpu
from evrm.executor.libvirt.executor import LibvirtExecutor
from evrm.monitor.libvirt import LibvirtMonitor
from evrm.monitor.libvirt_process import find_processes
from evrm.platform.libvirt.balloon import BalloonWatch, Report
from evrm.platform.libvirt.domain import describe
from evrm.platform.libvirt.link import Link, OverdueError

BALLOON = "<memballoon model='virtio'><stats period='1'/></memballoon>"
TAP = "<interface type='network'><target dev='vnet3'/>{}</interface>"
AGENT = "<channel><target name='org.qemu.guest_agent.0' state='connected'/></channel>"
ID = "uuid/7"


def xml(devices=BALLOON, extra="", vcpus=1):
    return (
        f"<domain type='kvm'><memory>1048576</memory><vcpu current='{vcpus}'>4</vcpu>{extra}"
        f"<devices>{devices}</devices></domain>"
    )


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (xml(""), "no balloon device"),
        (xml("<memballoon model='none'/>"), "no balloon device"),
        (xml(BALLOON + "<hostdev type='pci'/>"), "VFIO"),
        (xml(BALLOON + "<hostdev type='mdev'/>"), "VFIO"),
        (xml(BALLOON + "<interface type='hostdev'/>"), "VFIO"),
        (xml(extra="<memoryBacking><hugepages/></memoryBacking>"), "huge pages"),
        (xml(extra="<memoryBacking><locked/></memoryBacking>"), "locked"),
        (xml(extra="<launchSecurity type='sev'/>"), "encrypted"),
    ],
)
def test_memory_that_a_balloon_cannot_free_is_refused(text, why):
    assert why in describe(text).memory_refusal


def test_a_usb_device_pins_nothing_and_the_hot_plug_limit_is_no_ceiling():
    found = describe(xml(BALLOON + "<hostdev type='usb'/>", "<maxMemory>9999999</maxMemory>"))
    assert (found.memory_refusal, found.max_memory_bytes) == (None, GIB)


@pytest.mark.parametrize(
    ("devices", "taps", "why"),
    [
        (TAP.format(""), ("vnet3",), None),
        (TAP.format("<bandwidth><inbound average='9'/></bandwidth>"), ("vnet3",), "libvirt shapes"),
        ("<interface type='direct'><target dev='macvtap0'/></interface>", (), "no tap"),
        ("<interface type='user'/>", (), "no tap"),
    ],
)
def test_only_a_tap_that_libvirt_does_not_shape_is_offered(devices, taps, why):
    found = describe(xml(devices))
    assert found.taps == taps
    assert why in found.network_refusal if why else found.network_refusal is None


def test_labels_come_only_from_our_own_metadata():
    metadata = (
        "<metadata><o:settings xmlns:o='urn:other' enable='true'/>"
        "<x:settings xmlns:x='urn:evrm:1' class='latency' x:cpu.min='0.5'/></metadata>"
    )
    assert describe(xml(extra=metadata)).labels == {"evrm.class": "latency", "evrm.cpu.min": "0.5"}


def watched(*reports):
    """A watch that has polled once a second. Sizes are in MiB."""
    watch = BalloonWatch()
    for second, report in enumerate(reports, 1):
        kib = {key: value * 1024 for key, value in report.items() if key != "major_fault"}
        stamp = report.get("last_update", second)
        watch.update(Report.of(report | kib | {"last_update": stamp}), second)
    return watch


IDLE = {"actual": 1000, "available": 950, "usable": 800, "unused": 700}


@pytest.mark.parametrize(
    ("last", "used_mib"),
    [
        (IDLE, 200),
        ({"actual": 1000, "available": 950, "unused": 700}, 300),  # an older driver
        (IDLE | {"actual": 500, "available": 650, "usable": 500}, 200),  # reported at 700
        (IDLE | {"actual": 500, "available": 650, "usable": 450}, 250),  # and it grew meanwhile
        (IDLE | {"actual": 500, "usable": 500}, 200),  # the total includes the balloon
        (IDLE | {"usable": 10**9}, 0),  # a guest can say anything
    ],
)
def test_use_is_the_size_at_the_time_of_the_report_less_what_is_usable(last, used_mib):
    assert watched(IDLE, IDLE, last).used_bytes(3) == used_mib * MIB


@pytest.mark.parametrize(
    ("report", "why"),
    [
        ({"actual": 1000, "last_update": 0}, "virtio_balloon"),
        ({"actual": 1000, "rss": 900}, "Windows"),
        (IDLE | {"last_update": 5}, "stale"),
    ],
)
def test_figures_that_are_missing_or_never_change_are_unknown(report, why):
    watch = watched(report, report, report)
    assert math.isnan(watch.used_bytes(3))
    assert why in watch.refusal(3, period_s=1)


def test_figures_go_stale_when_the_reports_stop():
    watch = watched(IDLE, IDLE)
    assert watch.refusal(5, period_s=1) is None
    assert math.isnan(watch.used_bytes(7))


def test_growth_is_measured_between_reports_and_not_between_polls():
    grown = IDLE | {"usable": 775, "last_update": 3}
    assert watched(IDLE, IDLE, grown, grown).growth_bytes_s == 25 * MIB


def test_major_faults_are_pressure_only_while_memory_is_short():
    assert watched(IDLE, IDLE, IDLE | {"major_fault": 300}).stall_s == 0
    assert watched(IDLE, IDLE, IDLE | {"major_fault": 300, "unused": 20}).stall_s == 0.3
    assert watched(IDLE, IDLE, IDLE | {"swap_in": 10**6}).stall_s == 1  # no more than has passed


SCHEDULER = {"cpu_shares": 100, "global_period": 100_000, "vcpu_period": 50_000}
SCHEDULER |= {"global_quota": -1, "vcpu_quota": -1}


def test_a_vcpu_quota_counts_once_for_each_vcpu():
    assert libvirt_cpu.cores(SCHEDULER | {"vcpu_quota": 25_000}, 3) == 1.5
    assert libvirt_cpu.cores(SCHEDULER | {"vcpu_quota": 25_000, "global_quota": 70_000}, 3) == 0.7
    assert libvirt_cpu.cores(SCHEDULER, 3) == math.inf


@pytest.mark.parametrize(
    ("v2", "weight", "shares"),
    [
        (False, 2, 200),
        (False, 1e-9, 2),
        (False, 1e9, 262_144),
        (True, 2, 200),
        (True, 1e9, 10_000),
    ],
)
def test_weight_and_quota_stay_in_the_kernels_ranges(v2, weight, shares):
    target = Target({CPU: 0.001}, {CPU: 0.001}, weight=weight)
    planned = libvirt_cpu.plan(target, SCHEDULER, SCHEDULER, v2)
    assert (planned["cpu_shares"], planned["global_quota"]) == (shares, 1000)


@pytest.mark.parametrize(("cpus", "pinned"), [((1, 2), [2]), ((0,), [2, 3]), (None, [2, 3])])
def test_the_owners_pinning_is_only_narrowed(cpus, pinned):
    target = Target({CPU: 1}, {CPU: 1}, cpus=cpus)
    original, now = SCHEDULER | {"pin:0": [2, 3]}, SCHEDULER | {"pin:0": [3]}
    assert libvirt_cpu.plan(target, original, now, True)["pin:0"] == pinned


class FakeGuest:
    """A KVM guest with three vCPUs, two of them hot-pluggable. It is its own connection too."""

    def __init__(self):
        self.vcpus, self.offline, self.unplugs, self.agent = 3, 0, True, True
        self.memory = {"actual": GIB // 1024, "available": 10**6, "usable": 800_000}
        self.memory |= {"unused": 800_000, "last_update": time.time()}
        self.broken = False

    def __getattr__(self, name):
        constant = {"UUIDString": "uuid", "ID": 7, "jobInfo": [0], "state": [1], "close": 0}
        constant |= {"getLibVersion": 1, "lookupByUUIDString": self, "vcpusFlags": self.vcpus}
        constant |= {"memoryStats": self.memory, "schedulerParametersFlags": {}}
        return lambda *_: constant[name]

    def XMLDesc(self):
        plugged = "<vcpu enabled='yes' hotpluggable='yes'/>" * (self.vcpus - 1)
        return xml(BALLOON + AGENT * self.agent, f"<vcpus>{plugged}</vcpus>", self.vcpus)

    def guestVcpus(self):
        return {"vcpus": f"0-{self.vcpus - 1}", "online": f"0-{self.vcpus - self.offline - 1}"}

    def setVcpusFlags(self, count, flags):
        if flags == libvirt.VIR_DOMAIN_VCPU_GUEST:
            self.offline = self.vcpus - count
        elif count < self.vcpus and not self.unplugs:
            raise libvirt.libvirtError("vcpu unplug request timed out")
        else:
            assert flags == libvirt.VIR_DOMAIN_AFFECT_LIVE
            self.vcpus = count

    def setMemoryFlags(self, kib, flags):
        assert flags == libvirt.VIR_DOMAIN_AFFECT_LIVE
        if self.broken:
            raise libvirt.libvirtError("monitor\nfailed")


@pytest.fixture
def guest(monkeypatch):
    made = FakeGuest()
    monkeypatch.setattr(libvirt, "open", lambda _: made)
    return made


def step(executor, guest, cores):
    instance = Instance(ID, "guest", minimums={MEMORY: 0}, details=describe(guest.XMLDesc()))
    now, target = executor.read(ID, {}), Target({CPU: cores}, {CPU: cores})
    executor.follow(instance, target, None, View(now, now, Limits(), Limits(), 0))
    changes = executor.plan(instance, target, now, now)
    executor.write(ID, changes)
    return changes


def scaling(hold_s=0):
    return LibvirtExecutor(LibvirtConfig(scale_vcpus=True, vcpu_hold=hold_s))


def test_vcpus_are_unplugged_one_at_a_time_and_plugged_back(guest):
    executor = scaling()
    original = executor.read(ID, {})
    assert [step(executor, guest, 0.1) for _ in range(3)] == [{"vcpus": 2}, {"vcpus": 1}, {}]
    assert executor.way_back(ID, original, executor.read(ID, {})) == ({"vcpus": 3}, [])


def test_vcpus_stay_unless_asked_for_and_spare_for_a_while(guest):
    assert step(LibvirtExecutor(LibvirtConfig()), guest, 0.1) == {}
    assert step(scaling(hold_s=600), guest, 0.1) == {}


@pytest.mark.parametrize(("agent", "then"), [(True, {"offline_vcpus": 1}), (False, {})])
def test_after_a_failed_unplug_comes_the_agent_or_the_quota_alone(guest, agent, then):
    guest.unplugs, guest.agent, executor = False, agent, scaling()
    with pytest.raises(EngineError, match="timed out"):
        step(executor, guest, 0.1)
    assert step(executor, guest, 0.1) == then
    step(executor, guest, 4)
    assert step(executor, guest, 4) == {}  # no hot-add while the count is in doubt
    assert (guest.vcpus, guest.offline) == (3, 0)


@pytest.mark.parametrize("trouble", [{"usable": 1000}, {"unused": 1000}, {"last_update": 5}])
def test_a_balloon_that_cannot_reach_our_target_is_not_the_owners_change(guest, trouble):
    guest.memory |= trouble
    assert scaling().read(ID, {"balloon_bytes": 500 * MIB})["balloon_bytes"] == 500 * MIB


def test_a_target_that_was_never_set_is_not_read_back(guest):
    executor = scaling()
    executor.write(ID, {"balloon_bytes": 500 * MIB})
    guest.broken = True
    with pytest.raises(EngineError, match="monitor failed"):
        executor.write(ID, {"balloon_bytes": 900 * MIB})
    assert executor.read(ID, {"balloon_bytes": 900 * MIB})["balloon_bytes"] == 500 * MIB


def test_stale_figures_justify_no_shrink_not_even_in_a_restore(guest):
    guest.memory["last_update"], executor = 5, scaling()
    with pytest.raises(EngineError, match="stale"):
        executor.write(ID, {"balloon_bytes": 500 * MIB})
    now = executor.read(ID, {})
    original = now | {"balloon_bytes": 500 * MIB, "stats_period_s": 0}
    changes, (line,) = executor.way_back(ID, original, now)
    assert changes == {}
    assert "does not report" in line


def test_calls_to_a_stuck_guest_do_not_pile_up(guest):
    link, release, calls = Link(None), threading.Event(), []
    with pytest.raises(OverdueError):
        link.guest(ID, lambda _: release.wait(60), 0.05)
    with pytest.raises(OverdueError, match="earlier call"):
        link.guest(ID, calls.append, 60)
    assert link.call(lambda _: "others go on", 60) == "others go on"
    release.set()
    assert calls == []


@pytest.mark.parametrize("part", [LibvirtMonitor, LibvirtExecutor])
def test_no_libvirtd_is_one_line(part, tmp_path, capfd):
    with pytest.raises(EngineError, match=r"^cannot use libvirt at .*start libvirtd.*$"):
        part(LibvirtConfig(url=f"qemu+unix:///system?socket={tmp_path}/none"))
    assert capfd.readouterr().err == ""


def test_another_host_is_refused_before_any_connection(monkeypatch):
    monkeypatch.delattr(libvirt, "open")
    with pytest.raises(EngineError, match="only the host that it runs on"):
        Link("qemu+ssh://elsewhere.invalid/system")


def test_a_process_counts_only_in_the_guests_own_cgroup(tmp_path):
    scope = r"machine.slice/machine-qemu\x2d7\x2dweb.scope"
    (tmp_path / "cg" / scope / "libvirt/emulator").mkdir(parents=True)
    (tmp_path / "cg/user.slice").mkdir()
    (tmp_path / "self").mkdir()
    (tmp_path / "self/mountinfo").write_text(f"1 1 0:1 / {tmp_path}/cg rw - cgroup2 cgroup2 rw\n")
    for pid, uuid, cgroup in ((5, "uuid", f"{scope}/libvirt/emulator"), (6, "other", "user.slice")):
        (folder := tmp_path / str(pid)).mkdir()
        (folder / "cmdline").write_text(f"qemu\0-uuid\0{uuid}\0")
        (folder / "cgroup").write_text(f"0::/{cgroup}\n")
        (folder / "stat").write_text(f"{pid} (a) b) " + "1 " * 30)
    found = find_processes([ID, "other/8"], tmp_path)
    assert list(found) == [ID]
    assert found[ID].cgroup.file("cpu.stat") == tmp_path / "cg" / scope / "libvirt/cpu.stat"
