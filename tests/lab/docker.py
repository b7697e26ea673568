"""A private Docker engine, and the kernel's figures for its containers.

The readers here share no code with EVRM's, so that they can check it.
"""

import contextlib
import secrets
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import docker

from evrm_bench.images import HOST_FOLDERS, busybox_tar
from tests.lab.base import Holder, remove_cgroup, require_programs, run, stop, wait_for

CGROUPS = Path("/sys/fs/cgroup")
IMAGE = "lab-busybox:latest"


@dataclass(frozen=True)
class Limits:
    """A container's settings as the kernel holds them. None is "no limit"."""

    quota_us: int | None
    period_us: int
    weight: int  # cpu.shares on cgroup v1, cpu.weight on v2
    memory_bytes: int | None
    swap_bytes: int | None  # swap alone, on both versions
    reservation_bytes: int  # 0 when there is none

    @property
    def cores(self):
        return None if self.quota_us is None else self.quota_us / self.period_us


class Containers:
    """Starts containers through `self.client`, and reads their figures from the kernel."""

    image = IMAGE
    cgroup_version = 2 if (CGROUPS / "cgroup.controllers").exists() else 1

    def run(self, name, command="sleep 3600", *, labels=None, host_programs=False, **options):
        """Start a container. A `command` given as text runs in a shell; a list runs as it is."""
        if host_programs:
            folders = [folder for folder in HOST_FOLDERS if Path(folder).exists()]
            mounts = [docker.types.Mount(path, path, "bind", read_only=True) for path in folders]
            options["mounts"] = [*mounts, *options.get("mounts", [])]
            options["tmpfs"] = {"/tmp": "exec,mode=1777", **options.get("tmpfs", {})}
        if isinstance(command, str):
            command = ["sh", "-c", command]
        options.setdefault("stop_signal", "SIGKILL")
        container = self.client.containers.run(
            IMAGE, command, name=name, labels=labels or {}, detach=True, **options
        )
        container.reload()
        return container

    def pid(self, container):
        container.reload()
        return container.attrs["State"]["Pid"]

    def address(self, container, version=4):
        container.reload()
        network = next(iter(container.attrs["NetworkSettings"]["Networks"].values()))
        return network["IPAddress" if version == 4 else "GlobalIPv6Address"]

    def cgroup_file(self, container, name):
        """The path of one of a container's cgroup files, such as `memory.stat`."""
        raise NotImplementedError

    def cgroup_table(self, container, name):
        lines = self.cgroup_file(container, name).read_text().splitlines()
        return {key: int(value) for key, value in map(str.split, lines)}

    def _number(self, container, name):
        path = self.cgroup_file(container, name)
        if "sw" in name and not path.exists():  # a kernel without swap accounting
            return None
        word = path.read_text().split()[0]
        return None if word in ("max", "-1") or int(word) > 2**62 else int(word)

    def cpu_seconds(self, container):
        if self.cgroup_version == 2:
            return self.cgroup_table(container, "cpu.stat")["usage_usec"] / 1e6
        return self._number(container, "cpuacct.usage") / 1e9

    def cores_used(self, container, seconds):
        began, before = time.monotonic(), self.cpu_seconds(container)
        time.sleep(seconds)
        return (self.cpu_seconds(container) - before) / (time.monotonic() - began)

    def memory_used_bytes(self, container):
        name = "memory.current" if self.cgroup_version == 2 else "memory.usage_in_bytes"
        return self._number(container, name)

    def oom_kills(self, container):
        """Kills so far. The count goes with the cgroup, so keep the first process alive."""
        name = "memory.events" if self.cgroup_version == 2 else "memory.oom_control"
        return self.cgroup_table(container, name)["oom_kill"]

    def limits(self, container):
        def number(name):
            return self._number(container, name)

        if self.cgroup_version == 2:
            return Limits(
                quota_us=number("cpu.max"),
                period_us=int(self.cgroup_file(container, "cpu.max").read_text().split()[1]),
                weight=number("cpu.weight"),
                memory_bytes=number("memory.max"),
                swap_bytes=number("memory.swap.max"),
                reservation_bytes=number("memory.low"),
            )
        memory, with_swap = number("memory.limit_in_bytes"), number("memory.memsw.limit_in_bytes")
        return Limits(
            quota_us=number("cpu.cfs_quota_us"),
            period_us=number("cpu.cfs_period_us"),
            weight=number("cpu.shares"),
            memory_bytes=memory,
            swap_bytes=None if with_swap is None else with_swap - memory,
            reservation_bytes=number("memory.soft_limit_in_bytes") or 0,
        )

    def clear(self):
        """Remove every container."""

        def remove(entry):
            with contextlib.suppress(docker.errors.NotFound):
                self.client.api.remove_container(entry["Id"], force=True)

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(remove, self.client.api.containers(all=True)))


class DockerLab(Containers):
    """A dockerd of our own in `namespace`, keeping its data and log under `directory`."""

    gateway = "172.29.0.1"
    gateway6 = "fd00:29::1"

    def __init__(self, namespace, directory):
        require_programs("dockerd", "busybox")
        self.namespace = namespace
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        self.log = self.directory / "dockerd.log"
        self.cgroup_parent = f"evrm-lab-{secrets.token_hex(4)}"
        self.process = self.client = None
        # The engine's mounts live in a namespace of their own, and vanish with it.
        self._mounts = Holder("mnt")
        self._enter = ["nsenter", f"--mount={self._mounts.path}"]
        # A socket's path is limited to 108 bytes, which `directory` may exceed.
        self._sockets = Path(tempfile.mkdtemp(prefix="lab-", dir="/tmp"))
        self.env = {"DOCKER_HOST": f"unix://{self._sockets}/docker.sock"}
        try:
            # Hide the sockets and settings of any engine that the machine runs.
            for folder in filter(Path.is_dir, map(Path, ["/run", "/etc/docker"])):
                run([*self._enter, "mount", "-t", "tmpfs", "tmpfs", folder])
            self.start()
            self.client.api.import_image_from_data(busybox_tar(), *IMAGE.split(":"))
        except BaseException:
            self.close()
            raise

    def start(self):
        argv = [
            "dockerd",
            f"--host={self.env['DOCKER_HOST']}",
            f"--data-root={self.directory}/data",
            f"--exec-root={self._sockets}/x",
            f"--pidfile={self._sockets}/pid",
            f"--cgroup-parent=/{self.cgroup_parent}",
            "--exec-opt=native.cgroupdriver=cgroupfs",
            f"--bip={self.gateway}/16",
            "--ipv6",
            "--fixed-cidr-v6=fd00:29::/64",
            "--iptables=false",
            "--ip-masq=false",
            "--live-restore",
        ]
        with self.log.open("a") as log:
            self.process = self.namespace.popen(
                [*self._enter, *argv], stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        wait_for(self._answers, 120, lambda: f"dockerd:\n{self.log.read_text()[-3000:]}")

    def _answers(self):
        assert self.process.poll() is None, f"dockerd ended:\n{self.log.read_text()[-3000:]}"
        try:
            self.client = self.client or docker.DockerClient(self.env["DOCKER_HOST"])
            return self.client.ping()
        except (docker.errors.DockerException, OSError):
            return False

    def stop(self):
        """Stop the engine. Its containers keep running."""
        stop(self.process, 30)

    def restart(self):
        self.stop()
        self.start()

    def cgroup_file(self, container, name):
        hierarchy = CGROUPS if self.cgroup_version == 2 else CGROUPS / name.split(".")[0]
        return hierarchy / self.cgroup_parent / container.id / name

    def clear(self):
        """Remove every container and network, starting the engine again if a test stopped it."""
        if self.process.poll() is not None:
            self.start()
        super().clear()
        self.client.networks.prune()

    def close(self):
        with contextlib.ExitStack() as steps:  # last to first, each even if another fails
            steps.callback(shutil.rmtree, self.directory / "data", ignore_errors=True)
            steps.callback(shutil.rmtree, self._sockets, ignore_errors=True)
            steps.callback(remove_cgroup, self.cgroup_parent)
            steps.callback(self._mounts.close)
            if self.process:
                steps.callback(self.stop)
            if self.client:
                steps.callback(self.client.close)
                self.clear()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
