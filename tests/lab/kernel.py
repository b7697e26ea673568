"""Debian's kernels for test guests: fetched and unpacked once, never installed."""

import fcntl
import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.lab.base import require, require_programs, run

CACHE = Path(__file__).resolve().parents[2] / ".lab"
CLOUD = "linux-image-cloud-amd64"  # small and quick to boot
GENERIC = "linux-image-amd64"  # has 9p


@dataclass(frozen=True)
class Kernel:
    root: Path
    version: str

    @property
    def image(self):
        return self.root / "boot" / f"vmlinuz-{self.version}"

    def module_files(self, names):
        """The files of these modules and of all they depend on, in the order of loading."""
        plan = run(
            ["modprobe", "-d", self.root, "-S", self.version, "-a", "--show-depends", *names]
        )
        return list(dict.fromkeys(map(Path, re.findall(r"^insmod (\S+)", plan.stdout, re.M))))


def fetch_kernel(package=CLOUD):
    """The kernel that the metapackage `package` depends on."""
    require_programs("apt-get", "dpkg", "depmod", "modprobe")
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


def build_initramfs(kernel, path, script, modules=(), files=None):
    """Write a busybox initramfs that mounts /proc, /sys and /dev, loads `modules`, runs `script`.

    `files` maps paths in the guest to text or to a host `Path`; all are made executable.
    """
    require_programs("busybox")
    module_files = kernel.module_files(modules) if modules else []
    init = [
        "#!/bin/busybox sh",
        "/bin/busybox --install -s /bin",
        "export PATH=/bin",
        "mount -t proc proc /proc; mount -t sysfs sysfs /sys; mount -t devtmpfs dev /dev",
        *(f"insmod /modules/{file.name}" for file in module_files),
        script,
    ]
    content = {
        "init": "\n".join(init) + "\n",
        "bin/busybox": Path(shutil.which("busybox")),
        **{f"modules/{file.name}": file for file in module_files},
        **(files or {}),
    }
    with tempfile.TemporaryDirectory() as scratch:
        tree = Path(scratch)
        tree.chmod(0o755)
        for folder in ("proc", "sys", "dev", "tmp"):
            (tree / folder).mkdir()
        for name, source in content.items():
            target = tree / name.lstrip("/")
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(source.read_bytes() if isinstance(source, Path) else source.encode())
            target.chmod(0o755)
        archive = Path(path).resolve()
        run(["sh", "-c", 'find . | busybox cpio -o -H newc > "$0"', archive], cwd=tree)
    return archive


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
