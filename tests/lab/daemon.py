"""`evrm run` as an operator would start it: a process of its own."""

import json
import os
import signal
import subprocess
import sys

from evrm.core.errors import EvrmError
from evrm.daemon.control import ask
from tests.lab.base import IN_GUEST, wait_for

EVRM = [sys.executable, "-m", "evrm"]


class Daemon:
    """Use as a context manager. `prefix` enters the lab's namespace; `config` is TOML text."""

    def __init__(self, directory, *arguments, prefix=(), env=None, config=None, wait=True):
        directory.mkdir(parents=True, exist_ok=True)
        self.state_dir = directory / "state"
        self.log_path = directory / "evrm.log"
        self.config_path = directory / "evrm.toml"
        self._prefix, self._env = list(prefix), os.environ | (env or {})
        self._arguments = list(arguments)
        if config is not None:
            self.config_path.write_text(config)
            self._arguments += ["--config", str(self.config_path)]
        self.process = None
        self.start(wait)

    def start(self, wait=True):
        with self.log_path.open("ab") as log:
            command = self._command("run", *self._arguments)
            self.process = subprocess.Popen(command, env=self._env, stdout=log, stderr=log)
        if wait:
            try:
                wait_for(self._answers, 400 if IN_GUEST else 90, "the daemon's first tick")
            except BaseException:
                self.process.kill()  # no caller has this object yet, to end it
                raise

    def _answers(self):
        assert self.process.poll() is None, self.log
        try:
            return self.status()["pid"] == self.process.pid
        except EvrmError:
            return False

    def _command(self, *arguments):
        return [*self._prefix, *EVRM, *arguments, "--state-dir", str(self.state_dir)]

    @property
    def log(self):
        return self.log_path.read_text()

    def cli(self, *arguments):
        """Another evrm command on the same state folder."""
        command = self._command(*arguments)
        return subprocess.run(command, env=self._env, capture_output=True, text=True, timeout=120)

    def status(self):
        """What `evrm status --format json` prints, without the cost of a process."""
        return ask(self.state_dir, "status")

    def cli_status(self):
        return json.loads(self.cli("status", "--format", "json").stdout)

    def instance(self, name):
        def find():
            return next((i for i in self.status()["instances"] if i["name"] == name), None)

        return wait_for(find, 30, f"{name} in the status")

    def stop(self, number=signal.SIGTERM):
        """Returns the exit status."""
        self.process.send_signal(number)
        return self.process.wait(90)

    def kill(self):
        self.stop(signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        try:
            if self.process.poll() is None:
                self.stop()
        finally:
            self.process.kill()
            if failure:
                print(self.log[-8000:])
        assert failure or "Traceback" not in self.log, self.log
