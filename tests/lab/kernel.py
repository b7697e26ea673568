"""Debian's kernels for test guests: fetched and unpacked once, never installed."""

import fcntl
import os
import re
import subprocess
import tempfile
from pathlib import Path

from evrm_bench.images import Kernel, build_initramfs
from tests.lab.base import require, require_programs, run

CACHE = Path(__file__).resolve().parents[2] / ".lab"
CLOUD = "linux-image-cloud-amd64"  # small and quick to boot


def fetch_kernel(package=CLOUD):
    """The kernel that the metapackage `package` depends on."""
    require_programs("apt-get", "dpkg", "depmod", "modprobe", "busybox")
    root = CACHE / package
    CACHE.mkdir(exist_ok=True)
    with (CACHE / f"{package}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not root.exists():
            _unpack(package, root)
    return Kernel(root, next((root / "lib/modules").iterdir()).name)


def _unpack(package, root):
    listing = run(["apt-cache", "depends", package], check=False).stdout
    found = re.search(r"Depends: (linux-image-(\S+))", listing)
    require(found, f"apt does not know {package}; run apt-get update")
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        done = run(["apt-get", "download", found[1]], cwd=scratch, check=False, timeout=240)
        require(done.returncode == 0, f"cannot download {found[1]}: {done.stderr}")
        tree = Path(scratch, "tree")
        run(["dpkg", "-x", next(Path(scratch).glob("*.deb")), tree], timeout=240)
        if not (tree / "lib").exists():  # later releases keep the modules under /usr
            (tree / "lib").symlink_to("usr/lib")
        run(["depmod", "-b", tree, found[2]], timeout=240)
        tree.rename(root)


def kvm_works(kernel):
    """Whether `kernel` really boots under KVM: a nested host may offer the device, then hang."""
    if not os.access("/dev/kvm", os.R_OK | os.W_OK):
        return False
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    verdict = CACHE / f"kvm-{boot_id}"
    if not verdict.exists():
        verdict.write_text(str(_boots_under_kvm(kernel)))
    return verdict.read_text() == "True"


def _boots_under_kvm(kernel):
    with tempfile.TemporaryDirectory() as scratch:
        initramfs = build_initramfs(kernel, Path(scratch, "initramfs"), "echo UP; poweroff -f")
        argv = ["qemu-system-x86_64", "-accel", "kvm", "-cpu", "host", "-m", "256", "-no-reboot"]
        argv += ["-nodefaults", "-display", "none", "-serial", "stdio", "-initrd", initramfs]
        argv += ["-kernel", kernel.image, "-append", "console=ttyS0 quiet panic=-1"]
        try:
            done = run(argv, check=False, timeout=5, stdin=subprocess.DEVNULL, errors="replace")
        except subprocess.TimeoutExpired:
            return False
        return "UP" in done.stdout.split()
