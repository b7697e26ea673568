"""A cgroup v2 tree in a temporary folder, and a stand-in for the systemd that keeps it."""

import math

from evrm.core.contracts import Target
from evrm.core.resources import CPU, MEMORY
from evrm.platform.systemd import INFINITY, Bus, cpus_in

FILES = {
    "cgroup.controllers": "cpuset cpu memory",
    "cgroup.subtree_control": "cpuset cpu memory",
    "cgroup.events": "populated 1",
    "cgroup.procs": "",
    "cpu.max": "max 100000",
    "cpu.weight": "100",
    "cpuset.cpus": "",
    "memory.current": "0",
    "memory.stat": "inactive_file 0",
    "memory.low": "0",
    "memory.max": "max",
}
PROPERTIES = {
    **dict.fromkeys(("CPUQuotaPerSecUSec", "CPUWeight", "MemoryMax"), INFINITY),
    "AllowedCPUs": b"",
    "MemoryLow": 0,
    "IOAccounting": False,
    "LoadState": "loaded",
    "DropInPaths": [],
    "DefaultDependencies": True,
    "InactiveExitTimestamp": 0,
    "Names": [],
}


def cgroup(folder, files=None):
    """A file whose text is None is left out."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in (FILES | (files or {})).items():
        if text is not None:
            (folder / name).write_text(f"{text}\n")
    return folder


def apply(ledger, instance, cores=math.inf, memory_bytes=math.inf, **more):
    target = Target({CPU: 0.1, MEMORY: 0}, {CPU: cores, MEMORY: memory_bytes}, **more)
    ledger.apply(instance, target, ledger.refresh())
    return ledger.view


class FakeSystemd(Bus):
    """Stands in for a `Bus`. `after_set` runs once a change has landed, to cause a fault there."""

    def __init__(self, folder):
        super().__init__()
        self.mount, self.run = cgroup(folder / "cgroup"), folder / "run"
        for name in ("system", "transient"):
            (self.run / name).mkdir(parents=True)
        self.units, self.after_set, self.kernel_obeys, self.reloads = {}, None, True, 0

    def add(self, unit, text="", parent="system.slice", folder="system", **properties):
        file = self.run / folder / unit
        file.parent.mkdir(exist_ok=True)
        file.with_name("new").write_text(text)  # while the old one still has its inode
        file.with_name("new").replace(file)
        place = {"ControlGroup": f"/{parent}/{unit}", "FragmentPath": str(file)}
        self.units[unit] = PROPERTIES | place | properties
        return self._realize(unit)

    def get(self, unit, name, interface=""):
        return self.units[unit].get(name)

    def loaded_at_us(self):
        return self.reloads

    def set(self, unit, properties):
        self.units[unit] |= properties
        transient = (self.run / "transient" / unit).exists()
        folder = self.run / ("transient" if transient else "system.control") / f"{unit}.d"
        folder.mkdir(parents=True, exist_ok=True)
        for name, value in properties.items():
            key = name.removesuffix("PerSecUSec")
            (folder / f"50-{key}.conf").write_text(f"{key}={value}\n")
            self.units[unit]["DropInPaths"] = list(map(str, folder.glob("*.conf")))
        if self.kernel_obeys:
            self._realize(unit)
        if after_set := self.after_set:
            self.after_set = None
            after_set()

    def drop_ins(self):
        return {file.name: file.read_text() for file in self.run.glob("*/*.d/*")}

    def _realize(self, unit):
        has = {name: value for name, value in self.units[unit].items() if value != INFINITY}
        files = {
            "cpu.max": f"{has.get('CPUQuotaPerSecUSec', 'max')} 1000000",
            "cpu.weight": has.get("CPUWeight", 100),
            "cpuset.cpus": ",".join(map(str, cpus_in(has["AllowedCPUs"]))),
            "memory.low": has["MemoryLow"],
            "memory.max": has.get("MemoryMax", has.get("MemoryLimit", "max")),
        }
        return cgroup(self.mount / has["ControlGroup"][1:], files)
