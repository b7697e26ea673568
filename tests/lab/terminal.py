"""A real terminal: a tmux server of our own with one window."""

import shlex
import shutil
import tempfile

from tests.lab.base import require_programs, run, wait_for


class Terminal:
    """Runs `argv`, then prints `ended STATUS` and the terminal's modes, and stays open."""

    def __init__(self, argv, env=None, size=(80, 24)):
        require_programs("tmux")
        self._folder = tempfile.mkdtemp(prefix="lab-", dir="/tmp")
        self._tmux = ["tmux", "-u", "-f", "/dev/null", "-S", f"{self._folder}/socket"]
        settings = [
            f"{name}={value}" for name, value in ({"LANG": "C.UTF-8"} | (env or {})).items()
        ]
        command = shlex.join(["env", "-u", "LC_ALL", *settings, *map(str, argv)])
        script = f"{command}; echo ended $?; stty -a | grep -oE -- '-?icanon'; read line"
        run([*self._tmux, "new", "-d", "-x", size[0], "-y", size[1], "sh", "-c", script])

    def text(self, colours=False):
        return run([*self._tmux, "capture-pane", "-pe" if colours else "-p"]).stdout

    def wait(self, accept, timeout_s=30):
        """The screen, once it holds the text `accept` or satisfies that function."""
        check = accept if callable(accept) else lambda text: accept in text

        def accepted():
            return text if check(text := self.text()) else None

        return wait_for(accepted, timeout_s, lambda: f"{accept!r} in:\n{self.text()}", 0.1)

    def press(self, *keys):
        run([*self._tmux, "send-keys", *keys])

    def resize(self, width, height):
        run([*self._tmux, "resize-window", "-x", width, "-y", height])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        run([*self._tmux, "kill-server"], check=False)
        shutil.rmtree(self._folder)
