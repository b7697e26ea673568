"""The owners' settings on disk: two SQLite files with the same checksummed rows.

Either file alone is enough for a restore, so damage to one loses nothing.
"""

import contextlib
import json
import sqlite3
import threading
import zlib
from pathlib import Path

from evrm.backend import Entry, Store
from evrm.errors import EvrmError

VERSION = 1
FILES = ("journal.db", "journal-copy.db")


class JournalError(EvrmError):
    """The journal cannot be written, so nothing new may be changed."""


class Journal(Store):
    def __init__(self, state_dir: Path) -> None:
        self._paths = [state_dir / name for name in FILES]
        self._lock = threading.Lock()
        self._rows: dict[tuple[str, str], str] = {}
        self._files: list[sqlite3.Connection] = []
        self.damaged: list[Path] = []
        present = [path for path in self._paths if path.exists()]
        self._newer: list[int] = []
        for path in reversed(present):  # the first file is written first, so it wins
            try:
                self._load(path)
            except (sqlite3.Error, ValueError):
                self.damaged.append(path)
        # In one file alone, a higher version number is just damage.
        if present and len(self._newer) == len(present):
            raise EvrmError(
                f"{present[0]} is from a newer EVRM (format {self._newer[0]}); use that one"
            )

    def get(self, backend: str, id: str) -> Entry | None:
        body = self._rows.get((backend, id))
        return Entry(**json.loads(body)) if body else None

    def entries(self) -> list[Entry]:
        return [Entry(**json.loads(body)) for body in list(self._rows.values())]

    def put(self, entry: Entry) -> None:
        key, body = (entry.backend, entry.id), json.dumps(vars(entry))
        with self._lock:
            if self._rows.get(key) != body:
                self._write(key, body)
                self._rows[key] = body

    def delete(self, entry: Entry) -> None:
        key = (entry.backend, entry.id)
        with self._lock:
            if self._rows.pop(key, None) and not self.damaged:
                # An entry that stays behind is harmless: restoring twice changes nothing.
                with contextlib.suppress(JournalError):
                    self._write(key, None)

    def repair(self) -> None:
        """Set damaged files aside, and write what is known to new ones."""
        with self._lock:
            self._close_files()
            for path in self.damaged:
                for suffix in ("", "-wal"):
                    with contextlib.suppress(FileNotFoundError):
                        Path(f"{path}{suffix}").replace(f"{path}.damaged{suffix}")
            self.damaged = []
            self._write(None, None)

    def close(self) -> None:
        with self._lock:
            self._close_files()

    def _load(self, path: Path) -> None:
        with contextlib.closing(_connect(path)) as file:
            version = file.execute("PRAGMA user_version").fetchone()[0]
            if version > VERSION:
                self._newer.append(version)
                raise ValueError("unknown format")
            if version == 0:  # a crash came before its first commit
                return
            intact = True
            for backend, id, body, checksum in file.execute("SELECT * FROM entries"):
                if checksum == _checksum(backend, id, body):
                    self._rows[backend, id] = body
                else:
                    intact = False
            if not intact or file.execute("PRAGMA quick_check").fetchone() != ("ok",):
                raise ValueError("damaged")

    def _write(self, key: tuple[str, str] | None, body: str | None) -> None:
        if self.damaged:
            raise JournalError(f"{self.damaged[0]} is damaged; run `evrm restore` to repair it")
        try:
            if not self._files:
                self._open_files()
            for file in self._files if key else ():
                with file:
                    _store(file, key or ("", ""), body)
        except (sqlite3.Error, OSError) as error:
            self._close_files()
            raise JournalError(
                f"cannot write the journal in {self._paths[0].parent} ({error}), so nothing new is"
                " changed; free some space there"
            ) from None

    def _open_files(self) -> None:
        """Open both for writing, and bring each up to date with everything known."""
        for path in self._paths:
            path.touch(mode=0o600)
            file = _connect(path)
            self._files.append(file)
            file.execute("PRAGMA journal_mode = WAL")
            file.execute("PRAGMA wal_autocheckpoint = 64")
            # The copy guards against damage, not against power loss, so it need not wait for disk.
            file.execute(f"PRAGMA synchronous = {'FULL' if path == self._paths[0] else 'NORMAL'}")
            with file:
                file.execute("BEGIN")
                file.execute(
                    "CREATE TABLE IF NOT EXISTS entries (backend TEXT, id TEXT, body TEXT,"
                    " checksum INTEGER, PRIMARY KEY (backend, id))"
                )
                file.execute(f"PRAGMA user_version = {VERSION}")
                file.execute("DELETE FROM entries")
                for key, body in self._rows.items():
                    _store(file, key, body)

    def _close_files(self) -> None:
        for file in self._files:
            with contextlib.suppress(sqlite3.Error):
                file.close()
        self._files = []


def _connect(path: Path) -> sqlite3.Connection:
    file = sqlite3.connect(path, check_same_thread=False)
    # Without a shared-memory file it also opens on a full disk.
    file.execute("PRAGMA locking_mode = EXCLUSIVE")
    return file


def _store(file: sqlite3.Connection, key: tuple[str, str], body: str | None) -> None:
    if body is None:
        file.execute("DELETE FROM entries WHERE backend = ? AND id = ?", key)
    else:
        file.execute(
            "REPLACE INTO entries VALUES (?, ?, ?, ?)", (*key, body, _checksum(*key, body))
        )


def _checksum(backend: str, id: str, body: str) -> int:
    return zlib.crc32(f"{backend}\0{id}\0{body}".encode())
