"""An owner's updates, aimed at our own under systemd. Run with -s to see the counts."""

import contextlib

import pytest

from tests.lab.modern_inside import ENGINES, engine
from tests.lab.owner import Race


@pytest.mark.parametrize("name", ENGINES)
def test_no_update_by_an_owner_is_lost_in_silence(name, tmp_path, caplog):
    lab = engine(name)
    with contextlib.closing(Race(lab, lab.url, tmp_path)) as race:
        try:
            # An emulated engine is slow, so the moment of our write comes later.
            counts = race.count(4, 0, 150, caplog)
        finally:
            race.container.remove(force=True)
    assert counts["lost"] == 0
    assert counts["stood"] > counts["reported"]
