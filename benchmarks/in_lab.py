"""Run `evrm bench` on private engines, in a network namespace with no route out.

From the repository's root, as root:

    python -m benchmarks.in_lab [--guests] SCENARIO... [options of evrm bench]
    python -m benchmarks.in_lab --modern memory-stack [options of evrm bench]

--modern runs it in an emulated guest with zram. One that `python -m tests.lab.modern up --stack`
started is used and left running; otherwise one is booted for the purpose.
"""

import argparse
import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.lab.base import Namespace
from tests.lab.docker import DockerLab
from tests.lab.kernel import kvm_works
from tests.lab.libvirt import LibvirtLab
from tests.lab.modern import checkouts_guest


def on_modern_host(arguments):
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--modern", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("bench-results"))
    parser.add_argument("--format", default="table")
    ours, others = parser.parse_known_args(arguments)
    host = checkouts_guest(stack=True)
    with contextlib.nullcontext() if host.pid else host:
        host.sync()
        status = _bench_in(host, others, ours.out)
    # The guest has no matplotlib, and would be slow at it.
    report = [sys.executable, "-m", "evrm", "bench", "report", ours.out, f"--format={ours.format}"]
    return status or subprocess.call(report)


def _bench_in(host, arguments, out):
    with tempfile.TemporaryDirectory(dir=host.share) as folder:
        there, pid_file = f"/share/{Path(folder).name}", f"/run/{Path(folder).name}.pid"
        if (out / "runs").exists():
            shutil.copytree(out / "runs", f"{folder}/runs")
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: host.run(f"kill $(cat {pid_file})", 60))
        argv = ["evrm", "bench", *arguments, "--whole-host", "--no-report", f"--out={there}"]
        try:
            return host.run(f"echo $$ > {pid_file}; exec {shlex.join(argv)}", 86_400, echo=True)[0]
        finally:
            shutil.copytree(folder, out, dirs_exist_ok=True)


def main(arguments):
    if "--modern" in arguments:
        return on_modern_host(arguments)
    with contextlib.ExitStack() as undo:
        folder = undo.enter_context(tempfile.TemporaryDirectory())
        namespace = undo.enter_context(Namespace())
        env = os.environ | undo.enter_context(DockerLab(namespace, f"{folder}/docker")).env
        # Without a libvirt of our own, a guest scenario must fail and not find the machine's.
        env["LIBVIRT_DEFAULT_URI"] = f"qemu+unix:///system?socket={folder}/pass--guests"
        if "--guests" in arguments:
            arguments.remove("--guests")
            lab = undo.enter_context(LibvirtLab(namespace, f"{folder}/libvirt"))
            env |= lab.env
            arguments += ["--guest-kernel", lab.kernel.image]
            arguments += ["--guest-partition", f"/{lab.cgroup_parent}"]
            arguments += [] if kvm_works(lab.kernel) else ["--emulate"]
        bench = namespace.popen([sys.executable, "-m", "evrm", "bench", *arguments], env=env)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: bench.send_signal(signal.SIGINT))
        return bench.wait()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
