"""Runs `evrm run` or `evrm restore` in a forked child, and kills it at a seeded moment.

Forking from a process that has imported everything saves most of a second on each of a hundred
starts. It reads lines like "run 7", and answers with the command if the kill hit, else "finished".
"""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

from evrm.cli import main
from evrm.daemon import lifecycle
from evrm.executor.docker import executor
from evrm.monitor import docker as monitor  # noqa: F401

CONFIG = """
backends = ["docker"]
interval = "100ms"
pool = { cpu = 1.5, net = "50Mbit" }
refinement = { lend_spare = false, hard_shrink = true, reserve = "8MiB", startup = 0 }
recording.enable = false
log.level = "error"
"""


def child(command, directory, started):
    os.dup2(2, 1)
    lifecycle._FIRST_TICK_S = 0.03
    opened = executor.DockerExecutor.__init__

    def tell_and_open(*arguments):
        os.write(started, b"!")
        opened(*arguments)

    executor.DockerExecutor.__init__ = tell_and_open
    sys.argv = ["evrm", command, f"--state-dir={directory}/state"]
    sys.argv += [f"--config={directory}/evrm.toml"] * (command == "run")
    try:
        main()
    except SystemExit as end:
        print(end.code or "", end="", file=sys.stderr)
        os._exit(bool(end.code))
    finally:
        os._exit(2)


def attempt(command, seed, directory):
    starting, started = os.pipe()
    if not (pid := os.fork()):
        child(command, directory, started)
    os.close(started)
    os.read(starting, 1)  # the moment counts from its first call to the engine
    if seed:
        time.sleep(random.Random(seed).uniform(0, 0.7 if command == "run" else 0.12))
        os.kill(pid, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    os.close(starting)
    return {0: "finished", -signal.SIGKILL: command}.get(status, f"exit {status}")


if __name__ == "__main__":
    Path(sys.argv[1], "evrm.toml").write_text(CONFIG)
    for line in sys.stdin:
        name, number = line.split()
        print(json.dumps(attempt(name, int(number), sys.argv[1])), flush=True)
