import subprocess
import sys
import time

import pytest

from evrm.cli import main


@pytest.fixture
def evrm(monkeypatch, capsys, tmp_path):
    """The command, run in this process on the state folder `tmp_path`, in UTC."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["evrm", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        out, err = capsys.readouterr()
        code = ending.value.code
        code, err = (1, f"{err}{code}\n") if isinstance(code, str) else (code, err)
        return subprocess.CompletedProcess(arguments, code, out, err)

    with monkeypatch.context() as patch:
        patch.setenv("TZ", "UTC")
        patch.setenv("EVRM_STATE_DIR", str(tmp_path))
        patch.delenv("EVRM_CONFIG", raising=False)
        patch.chdir(tmp_path)
        time.tzset()
        yield run
    time.tzset()
