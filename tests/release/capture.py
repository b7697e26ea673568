"""Write the running code's names and files: `python -m tests.release.capture FOLDER`, as root.

Run it once for each release, in a checkout of that release.
"""

import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from evrm import models
from tests.lab.base import Namespace, run
from tests.lab.daemon import EVRM
from tests.lab.docker import DockerLab
from tests.release import names

RECIPE = """\
updates = 1200
actor_layers = [4]
critic_layers = [4]
hosts = 2
pattern_hosts = 2
library_hosts = 4
episode_ticks = 100
batch_size = 64
replay_ticks = 20
"""


def save(path, lines):
    path.write_text("".join(f"{line}\n" for line in sorted(set(lines))))


def interrupt_training(folder):
    folder.mkdir()
    (recipe := folder / "recipe.toml").write_text(RECIPE)
    command = [*EVRM, "train", "--recipe", recipe, "--out", folder / "model.safetensors"]
    with subprocess.Popen(command) as training:
        while not handles(training.pid, signal.SIGTERM):
            time.sleep(0.01)
        time.sleep(1)
        training.terminate()
    assert (folder / "model.safetensors.progress").exists()


def handles(pid, number):
    mask = Path(f"/proc/{pid}/status").read_text().partition("SigCgt:")[2].split()[0]
    return int(mask, 16) >> (number - 1) & 1


def main(folder):
    (lists := folder / "names").mkdir(parents=True)
    with (
        tempfile.TemporaryDirectory() as scratch,
        Namespace() as namespace,
        DockerLab(namespace, Path(scratch, "docker")) as lab,
    ):
        save(lists / "daemon.txt", names.keys_and_metrics_of_a_daemon(lab, Path(scratch)))
        shutil.copytree(Path(scratch, "state/recording"), folder / "recording")
    report = run([*EVRM, "report", folder / "recording", "--format", "json"])
    (folder / "report.json").write_text(report.stdout)
    save(lists / "flags.txt", names.flags())
    save(lists / "config.txt", names.config_keys())
    save(lists / "python.txt", names.python_arguments())
    save(lists / "json.txt", names.keys_without_a_host(folder))
    shutil.copy(Path(models.__path__[0], "default.safetensors"), folder / "model.safetensors")
    interrupt_training(folder / "training")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
