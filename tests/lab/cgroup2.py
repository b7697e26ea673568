"""Run engine tests on a real cgroup v2 kernel, in a guest that borrows this machine's programs.

By hand: python -m tests.lab.cgroup2 tests/engines/test_docker_lab.py
"""

import compileall
import os
import platform
import shlex
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from tests.lab.base import require, require_programs, stop
from tests.lab.kernel import GENERIC, build_initramfs, fetch_kernel, kvm_works

CHECKOUT = Path(__file__).resolve().parents[2]
IN_GUEST = "EVRM_LAB_GUEST" in os.environ

# The guest's /usr is this machine's and lacks its modules, so all are loaded at boot.
MODULES = [
    *("virtio_pci", "9p", "9pnet_virtio"),
    *("overlay", "bridge", "veth", "macvlan", "tun", "tcp_diag"),
    *("ifb", "sch_htb", "sch_ingress", "sch_fq_codel", "cls_u32", "act_mirred"),
]


@dataclass(frozen=True)
class Result:
    returncode: int | None  # pytest's; None if the guest died or ran out of time
    outcomes: dict[str, str]  # "module::test" to passed, failure, error or skipped
    output: str
    seconds: float


def run_pytest(args, *, memory_mib=3072, timeout_s=280):
    """Boot the guest, run pytest there with CI=true, and echo its output as it comes.

    The guest has no network device, and can write to nothing of ours but a folder for its report.
    """
    require(not IN_GUEST, "a guest cannot start another")
    require(platform.machine() == "x86_64", "the guest runs this machine's programs as x86-64")
    require_programs("qemu-system-x86_64", "dockerd")
    kernel, shared = fetch_kernel(GENERIC), _shared_folders()
    # The guest cannot save bytecode, and would compile the package at every start of `evrm`.
    compileall.compile_dir(CHECKOUT / "evrm", quiet=2)
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report")
        report.mkdir()
        files = {"job": _job(args), "ld.so.cache": Path("/etc/ld.so.cache")}
        initramfs = build_initramfs(kernel, Path(scratch, "initrd"), _init(shared), MODULES, files)
        argv = ["qemu-system-x86_64", "-nodefaults", "-no-reboot", "-display", "none"]
        argv += ["-serial", "stdio", "-smp", "2", "-m", str(memory_mib)]
        # Nehalem is the oldest processor that numpy accepts, and newer ones are slower to emulate.
        argv += ["-accel", "kvm", "-cpu", "host"] if kvm_works(kernel) else ["-cpu", "Nehalem"]
        argv += ["-kernel", str(kernel.image), "-initrd", str(initramfs), "-append"]
        argv += ["console=ttyS0 loglevel=1 panic=-1 mitigations=off init_on_alloc=0"]
        for number, folder in enumerate(shared):
            argv += _export(folder, f"shared{number}", readonly="on")
        argv += _export(report, "report", readonly="off")
        output = _stream(argv, timeout_s)
        status = report / "status"
        return Result(
            returncode=int(status.read_text()) if status.exists() else None,
            outcomes=_outcomes(report / "junit.xml"),
            output=output,
            seconds=time.monotonic() - began,
        )


def _shared_folders():
    wanted = {Path(p) for p in ("/usr", "/etc/alternatives", sys.base_prefix, sys.prefix, CHECKOUT)}
    wanted |= {folder.resolve() for folder in wanted}
    return sorted(f for f in wanted if f.is_dir() and not wanted.intersection(f.parents))


def _export(folder, tag, readonly):
    path = str(folder).replace(",", ",,")
    options = f"security_model=none,multidevs=remap,readonly={readonly}"
    return ["-virtfs", f"local,path={path},mount_tag={tag},{options}"]


def _init(shared):
    mount = "mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000"
    lines = [
        "set -e",
        # Containers cannot pivot away from an initramfs, so move to a tmpfs.
        "mkdir /new; mount -t tmpfs -o mode=755 root /new; cd /new",
        "mkdir -p proc sys dev run tmp etc var root report; chmod 1777 tmp; ln -s /run var/run",
        "for name in bin sbin lib lib64; do ln -s usr/$name $name; done",
        "cp /job .; cp /ld.so.cache etc",
        "echo root:x:0:0::/root:/bin/sh > etc/passwd; echo root:x:0: > etc/group",
        "echo 127.0.0.1 localhost > etc/hosts; touch etc/resolv.conf; ip link set lo up",
        f"{mount} report report",
    ]
    for number, folder in enumerate(shared):
        target = shlex.quote(f"/new{folder}")
        lines.append(f"mkdir -p {target}; {mount},ro,cache=loose shared{number} {target}")
    lines += [
        "for name in proc sys dev; do mount --move /$name $name; done",
        "mkdir dev/pts dev/shm; mount -t devpts pts dev/pts; mount -t tmpfs shm dev/shm",
        "mount -t cgroup2 cgroup2 sys/fs/cgroup",
        "echo +cpu +cpuset +memory +io +pids > sys/fs/cgroup/cgroup.subtree_control",
        # Docker looks for swap accounting in its own cgroup, and the root has none.
        "mkdir sys/fs/cgroup/job; echo 1 > sys/fs/cgroup/job/cgroup.procs",
        "exec switch_root /new /bin/sh /job",
    ]
    return "\n".join(lines)


def _job(args):
    settings = {
        "PATH": f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin",
        "HOME": "/root",
        "LANG": "C.UTF-8",
        "CI": "true",
        "EVRM_LAB_GUEST": "1",
        "HYPOTHESIS_STORAGE_DIRECTORY": "/tmp/hypothesis",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # every import is slow under emulation
    }
    pytest = [sys.executable, "-m", "pytest", "-p", "pytest_timeout", "-p", "no:cacheprovider"]
    pytest += ["--color=no", "--junitxml=/report/junit.xml", *map(str, args)]
    environment = [f"{name}={value}" for name, value in settings.items()]
    command = shlex.join(["/usr/bin/env", *environment, *pytest])
    return (
        f"cd {shlex.quote(str(CHECKOUT))} && {command}\n"
        "echo $? > /report/status\n"
        "/usr/bin/busybox poweroff -f\n"
    )


def _stream(argv, timeout_s):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    chunks = []
    with subprocess.Popen(argv, **pipes) as qemu:
        deadline = threading.Timer(timeout_s, qemu.kill)
        deadline.start()
        try:
            while chunk := qemu.stdout.read1():
                chunks.append(chunk.decode(errors="replace").replace("\r", ""))
                print(chunks[-1], end="", flush=True)
        finally:
            deadline.cancel()
            stop(qemu)
    return "".join(chunks)


def _outcomes(path):
    if not path.exists():
        return {}
    return {
        f"{case.get('classname').rpartition('.')[2]}::{case.get('name')}": next(
            (note.tag for note in case if note.tag in ("failure", "error", "skipped")), "passed"
        )
        for case in ElementTree.parse(path).iter("testcase")
    }


if __name__ == "__main__":
    result = run_pytest(sys.argv[1:], timeout_s=3600)
    print(f"The guest ran for {result.seconds:.0f} s.")
    sys.exit(1 if result.returncode is None else result.returncode)
