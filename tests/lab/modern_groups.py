"""Inside the modern host: loads in plain units, and in the children of a cgroup."""

import os
import shlex
import shutil
import signal
import subprocess
import time
from pathlib import Path

from tests.lab.base import catches, remove_cgroup, wait_for
from tests.lab.docker import CGROUPS
from tests.lab.modern_inside import UNITS, systemctl
from tests.lab.modern_settings import cpus, folder_settings, unit_settings
from tests.lab.workloads import switchable_hog

HOG = ["/bin/sh", "-c", switchable_hog(1)]


class Load:
    """A command of workloads.py in a cgroup, and the kernel's figures for that."""

    def __init__(self, folder):
        self.folder, self.name = folder, folder.name

    def read(self, file):
        return (self.folder / file).read_text().strip()

    def number(self, file, key=None):
        words = self.read(file).split()
        return float(words[words.index(key) + 1 if key else 0].replace("max", "inf"))

    @property
    def cores(self):
        return self.number("cpu.max") / int(self.read("cpu.max").split()[1])

    @property
    def cpus(self):
        return cpus(self.read("cpuset.cpus.effective"))

    def cores_used(self):
        began_s, before_us = time.monotonic(), self.number("cpu.stat", "usage_usec")
        time.sleep(1)
        used_us = self.number("cpu.stat", "usage_usec") - before_us
        return used_us / 1e6 / (time.monotonic() - began_s)

    def go(self):
        self._send(signal.SIGUSR1)

    def rest(self):
        self._send(signal.SIGUSR2)

    def _send(self, number):
        def listener():
            pids = sorted(map(int, self.read("cgroup.procs").split()))
            return next((pid for pid in pids if catches(pid, number)), None)

        os.kill(wait_for(listener, 90, f"{self.name} to listen"), number)


class Units:
    """Services with files of their own. Owners' limits are given as systemd's settings."""

    name, backend, url = "units", "systemd", ""

    def __init__(self):
        self._names = []

    def run(self, name, command=HOG, *settings):
        unit, script = f"{name}.service", Path(f"/run/{name}.sh")
        script.write_text(f"exec {shlex.join(command)}\n")
        lines = ["[Service]", f"ExecStart=/bin/sh {script}", *settings, ""]
        (UNITS / unit).write_text("\n".join(lines))
        systemctl("start", unit)
        return self.load(unit)

    def load(self, unit):
        self._names.append(unit)
        return Load(CGROUPS / "system.slice" / unit)

    def set_cores(self, load, cores):
        systemctl("set-property", "--runtime", load.name, f"CPUQuota={cores:.0%}")

    def settings(self, loads):
        units = unit_settings([load.name for load in loads])
        return units | folder_settings([load.folder for load in loads])

    def clear(self):
        systemctl("stop", *self._names, check=False)
        for unit in self._names:
            (UNITS / unit).unlink(missing_ok=True)
            for top in (Path("/etc/systemd"), Path("/run/systemd")):
                for folder in top.glob(f"*/{unit}.d"):
                    shutil.rmtree(folder)


class Children:
    """The children of a cgroup that systemd has delegated. Limits are given as FILE=TEXT."""

    name, backend, url = "children", "cgroup", ""

    def __init__(self):
        command = "[Service]\nExecStart=sleep infinity\nDelegate=yes\nDelegateSubgroup=main\n"
        (UNITS / "jobs.service").write_text(command)
        systemctl("start", "jobs.service")
        self.root = CGROUPS / "system.slice/jobs.service"
        (self.root / "cgroup.subtree_control").write_text("+cpu +cpuset +memory")
        self._processes = []

    def run(self, name, command=HOG, *settings):
        (folder := self.root / name).mkdir()
        for file, text in (setting.split("=") for setting in settings):
            (folder / file).write_text(text)
        enter = ["/bin/sh", "-c", f'echo 0 > {folder}/cgroup.procs && exec "$@"', "sh"]
        self._processes.append(subprocess.Popen([*enter, *command], stdout=subprocess.DEVNULL))
        return Load(folder)

    def remove(self, load):
        remove_cgroup(str(load.folder.relative_to(CGROUPS)))

    def set_cores(self, load, cores):
        (load.folder / "cpu.max").write_text(f"{round(cores * 100_000)} 100000")

    def settings(self, loads):
        return folder_settings([self.root, *(load.folder for load in loads)])

    def clear(self):
        systemctl("stop", "jobs.service")
        for process in self._processes:
            process.wait()
