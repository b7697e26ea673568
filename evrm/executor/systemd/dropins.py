"""A unit's runtime drop-ins, kept as its owner had them.

systemd saves each property that is set in a drop-in. That replaces the owner's own from
`systemctl set-property --runtime`, and would override later edits of the unit's file. So each
change is cleared away again, and lives on in systemd's memory alone, until the next reload.

Only a changed memory limit gets a drop-in of ours, since losing it at a reload could kill.
"""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from evrm.core.errors import EngineError
from evrm.platform import host
from evrm.platform.groups import name_in
from evrm.platform.systemd import INFINITY

_OURS = "zz-evrm.conf"  # drop-ins apply in the order of their names
_NOTE = ".evrm"  # beside a drop-in while we change it; systemd reads only .conf
_SIZE = r"(\d+(?:\.\d*)?)\s*([KMGTPE]?)B?\s*"


class DropIns:
    def __init__(self, run: Path, id: str) -> None:
        unit = name_in(id)
        self._ours = run / "system.control" / f"{unit}.d" / _OURS
        transient = run / "transient" / f"{unit}.d"
        self._folders = [self._ours.parent, transient]
        self._systemds = transient if (run / "transient" / unit).exists() else self._ours.parent
        self._heading = f"# Set by EVRM for {id}. A restore removes it.\n[{_type(unit)}]\n"

    def save(self, name: str, before: Any, ours: Any) -> None:
        """Note the owner's drop-in for a property, so that `put_back` works after a crash too."""
        file = self._systemds / f"50-{name.removesuffix('PerSecUSec')}.conf"
        with _file_errors():
            note = {"name": name, "values": [before, ours], "text": _read(file)}
            _write(file.with_suffix(_NOTE), json.dumps(note))

    def put_back(self, live: Callable[[str], Any]) -> None:
        """Undo what systemd has written for us. `live` gives a property's present value."""
        with _file_errors():
            for path in [path for folder in self._folders for path in folder.glob(f"*{_NOTE}")]:
                note = json.loads(path.read_text())
                if live(note["name"]) in note["values"]:  # or the owner has written it since
                    _write(path.with_suffix(".conf"), note["text"])
                _write(path, None)

    def held_bytes(self) -> int:
        """The memory limit in our own drop-in; 0 without one."""
        with _file_errors():
            _, ours, line = (_read(self._ours) or "").partition(self._heading)
        return (_memory_max([line]) or 0) if ours else 0

    def hold(self, limit_bytes: int) -> None:
        with _file_errors():
            _write(self._ours, f"{self._heading}MemoryMax={limit_bytes}\n" if limit_bytes else None)

    def declared_bytes(self, fragment: str, drop_ins: Iterable[str]) -> int:
        """The MemoryMax that the unit's files come to without ours."""
        texts: dict[str, str] = {}
        for path in map(Path, sorted(drop_ins)):  # of two with one name, that in /etc counts
            if path.name != _OURS and (text := _owners_text(path)) is not None:
                texts.setdefault(path.name, text)
        in_order = [_owners_text(Path(fragment)) or "", *(texts[name] for name in sorted(texts))]
        return _memory_max(in_order) or INFINITY


def _type(unit: str) -> str:
    return unit.rpartition(".")[2].title()


def _owners_text(file: Path) -> str | None:
    with contextlib.suppress(OSError, ValueError):  # no file, or one that the sandbox hides
        note = _read(file.with_suffix(_NOTE))
        return json.loads(note)["text"] if note else _read(file)
    return None


def _memory_max(texts: Iterable[str]) -> int | None:
    """The last MemoryMax= that systemd would accept."""
    found = None
    for value in re.findall(r"(?m)^[ \t]*MemoryMax[ \t]*=(.*)", "\n".join(texts)):
        if (value := value.strip()) in ("", "infinity"):
            found = INFINITY
        elif re.fullmatch(r"\d+(\.\d+)?%", value):
            found = int(host.memory_bytes()[0] * float(value[:-1]) / 100)
        elif re.fullmatch(f"(?>{_SIZE})+", value):
            parts = re.findall(_SIZE, value)
            found = sum(int(float(n) * 1024 ** " KMGTPE".index(unit or " ")) for n, unit in parts)
    return found


def _read(file: Path) -> str | None:
    try:
        return os.fsdecode(file.read_bytes())
    except FileNotFoundError:
        return None


def _write(file: Path, text: str | None) -> None:
    """Replace a file in one step, or with None remove it. All may read it, whatever our umask."""
    if text is None:
        file.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # it holds other files
            file.parent.rmdir()
        return
    for folder in (file.parent.parent, file.parent):
        if not folder.exists():
            folder.mkdir(exist_ok=True)
            folder.chmod(0o755)
    partial = file.with_name(".partial")
    partial.write_bytes(os.fsencode(text))
    partial.chmod(0o644)
    partial.replace(file)


@contextlib.contextmanager
def _file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise EngineError(
            f"cannot use {error.filename or 'its drop-ins'}: {error.strerror};"
            " run as root, with the ReadWritePaths of the shipped unit"
        ) from None
