"""Run `evrm bench` on private engines, in a network namespace with no route out.

From the repository's root, as root:

    python -m benchmarks.in_lab [--guests] SCENARIO... [options of evrm bench]
"""

import contextlib
import os
import signal
import sys
import tempfile

from tests.lab.base import Namespace
from tests.lab.docker import DockerLab
from tests.lab.kernel import kvm_works
from tests.lab.libvirt import LibvirtLab


def main(arguments):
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
