import contextlib
import random
import shutil
import sqlite3

import pytest

from evrm.backend import Entry
from evrm.daemon.journal import FILES, Journal, JournalError
from evrm.errors import EvrmError

ENTRIES = [
    Entry("docker", "unix:///x", f"id{i}", f"web-{i}", {"cpu": [i, -1, 0]}, {"cpu": [[5, -1, 0]]})
    for i in range(60)
]


def opened(folder):
    return contextlib.closing(Journal(folder))


def by_id(journal):
    return sorted(journal.entries(), key=lambda entry: int(entry.id[2:]))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "state").mkdir()
    with opened(tmp_path / "state") as journal:
        for entry in ENTRIES:
            journal.put(entry)
    return tmp_path / "state"


def test_entries_last_until_deleted(folder):
    with opened(folder) as journal:
        journal.delete(ENTRIES[0])
    with opened(folder) as journal:
        assert by_id(journal) == ENTRIES[1:]
        assert journal.get("docker", "id7") == ENTRIES[7]


@pytest.mark.parametrize("name", FILES)
def test_any_damage_to_one_file_loses_nothing(folder, tmp_path, name):
    for seed in range(40):
        rng, copy = random.Random(seed), shutil.copytree(folder, tmp_path / str(seed))
        data = bytearray((copy / name).read_bytes())
        at = rng.randrange(len(data) if seed % 4 else 100)
        if seed % 5:
            data[at : at + 4] = rng.randbytes(4)
        else:
            del data[at:]
        (copy / name).write_bytes(data)
        with opened(copy) as journal:
            assert by_id(journal) == ENTRIES, seed


def test_damage_stops_writing_until_it_is_repaired(folder):
    (folder / FILES[0]).write_bytes(b"junk" * 2000)
    with opened(folder) as journal:
        with pytest.raises(JournalError, match="damaged; run `evrm restore`"):
            journal.put(Entry("docker", "", "id99", "new", {}))
        journal.repair()
    (folder / FILES[1]).unlink()
    with opened(folder) as journal:
        assert (by_id(journal), journal.damaged) == (ENTRIES, [])
    assert (folder / f"{FILES[0]}.damaged").read_bytes() == b"junk" * 2000


def test_a_newer_format_is_refused_by_name(folder):
    for name in FILES:
        with contextlib.closing(sqlite3.connect(folder / name)) as file:
            file.execute("PRAGMA user_version = 2")
    with pytest.raises(EvrmError, match=r"newer EVRM \(format 2\)"):
        Journal(folder)
