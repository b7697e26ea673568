import contextlib

import pytest

from evrm.daemon.journal import Journal


@pytest.fixture
def journal(tmp_path):
    (tmp_path / "state").mkdir()
    with contextlib.closing(Journal(tmp_path / "state")) as opened:
        yield opened
