"""What every lab needs: preconditions, waiting, and a private network namespace."""

import contextlib
import ctypes
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

CLONE_NEWNET = 0x40000000
IN_GUEST = "EVRM_LAB_GUEST" in os.environ  # on the modern host of modern.py


def require(condition, why):
    """Skip the test unless `condition` holds. In CI a test that cannot run fails."""
    if condition:
        return
    if os.environ.get("CI", "").lower() == "true":
        pytest.fail(f"cannot run in CI: {why}", pytrace=False)
    pytest.skip(why)


def require_programs(*names):
    missing = [name for name in names if not shutil.which(name)]
    require(not missing, f"not installed: {', '.join(missing)}")


def wait_for(predicate, timeout_s, what, interval_s=0.05):
    """Return the first true value of `predicate()`. `what` is a text, or a function giving one."""
    deadline = time.monotonic() + timeout_s
    while not (value := predicate()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout_s} s for {what() if callable(what) else what}")
        time.sleep(interval_s)
    return value


def run(argv, *, check=True, timeout=60, **kwargs):
    """Run a command to its end with its output captured as text; a failure shows that output."""
    argv = [str(word) for word in argv]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=timeout, **kwargs)
    if check and done.returncode:
        raise RuntimeError(f"{argv} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done


def stop(process, timeout_s=10):
    """End a child process, politely first."""
    process.terminate()
    try:
        process.wait(timeout_s)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def catches(pid, number):
    """Whether a process has a handler for a signal. Until then, a container's first drops it."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False
    caught = int(re.search(r"SigCgt:\t(\w+)", status)[1], 16)
    # runc has handlers of its own, until it becomes the container's program.
    return bool(caught >> (number - 1) & 1) and not status.startswith("Name:\trunc")


class Holder:
    """A process that keeps a new namespace of one kind (`net` or `mnt`) alive."""

    def __init__(self, kind):
        option = {"net": "--net", "mnt": "--mount"}[kind]
        # A session of its own: Ctrl-C must leave it alive for the clean-up.
        self._process = subprocess.Popen(
            ["unshare", option, "sh", "-c", "echo ready; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        require(self._process.stdout.readline(), f"cannot make a {kind} namespace")
        self._kind = kind
        self.path = Path(f"/proc/{self._process.pid}/ns/{kind}")
        self._identity = self.path.readlink()
        assert self._identity != Path(f"/proc/self/ns/{kind}").readlink()

    def _members(self):
        members = []
        # Not a glob, which raises when a process ends under it.
        for folder in Path("/proc").iterdir():
            with contextlib.suppress(OSError):
                link = folder / "ns" / self._kind
                if folder.name.isdigit() and link.readlink() == self._identity:
                    members.append(int(folder.name))
        return set(members) - {os.getpid(), self._process.pid}

    def close(self):
        """Kill whatever still lives in the namespace, daemons that detached themselves too."""
        # Once the holder is gone, the kernel may give its namespace's number to a stranger.
        if self._process.poll() is None:
            wait_for(lambda: not kill_all(self._members()), 20, "the lab's processes to end")
        self._process.communicate()


def kill_all(pids):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    return pids


class Namespace:
    """A network namespace with loopback up and no route out."""

    def __init__(self):
        require(os.geteuid() == 0, "a lab needs root")
        require_programs("unshare", "nsenter", "ip")
        self._holder = Holder("net")
        self._children = []
        self.path = self._holder.path
        # Not `ip netns exec`: it remounts /sys, where the cgroups are.
        self.prefix = ["nsenter", f"--net={self.path}"]
        self.run(["ip", "link", "set", "lo", "up"])

    def run(self, argv, **kwargs):
        return run([*self.prefix, *argv], **kwargs)

    def popen(self, argv, **kwargs):
        """Start a process inside; it ends with the namespace at the latest."""
        kwargs.setdefault("start_new_session", True)
        process = subprocess.Popen([*self.prefix, *map(str, argv)], **kwargs)
        self._children.append(process)
        return process

    @contextlib.contextmanager
    def entered(self):
        """Move the calling thread inside. Sockets opened and threads started there stay there."""
        with Path("/proc/thread-self/ns/net").open() as home, self.path.open() as lab:
            _setns(lab)
            try:
                yield
            finally:
                _setns(home)

    def close(self):
        for process in reversed(self._children):
            stop(process)
        self._holder.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def _setns(file):
    if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")


def remove_cgroup(name):
    """Remove a lab's top-level cgroup from every hierarchy, with whatever runs in it."""
    root = Path("/sys/fs/cgroup")
    for top in {path.resolve() for path in [*root.glob(name), *root.glob(f"*/{name}")]}:
        for folder, _, _ in os.walk(top, topdown=False):
            wait_for(lambda path=Path(folder): _remove_leaf(path), 20, f"{folder} to empty")


def _remove_leaf(path):
    with contextlib.suppress(OSError):
        kill_all([int(pid) for pid in (path / "cgroup.procs").read_text().split() if pid != "0"])
    with contextlib.suppress(OSError):  # a threaded cgroup has no list of processes
        path.rmdir()
    return not path.exists()
