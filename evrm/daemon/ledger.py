"""Changing one instance so that it can always be changed back: journal, write, read back."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from evrm.backend import DRIFT, Entry, Executor, Instance, Limits, Settings, Store, Target
from evrm.errors import DeferredError, EngineError, GoneError, RefusedError

log = logging.getLogger(__name__)

_MOST_UNCONFIRMED = 8


@dataclass(frozen=True)
class View:
    """An instance's settings as last read. The loop reads this while workers replace it."""

    original: Settings
    now: Settings
    owner_limits: Limits
    limits: Limits
    owner_changes: int  # counts changes by hand
    not_in_force: Mapping[int, str] = field(default_factory=dict)  # resource -> what is instead


class Ledger:
    """Its methods call the engine, one at a time, on a worker thread."""

    def __init__(self, backend: str, executor: Executor, store: Store, id: str, name: str) -> None:
        self._executor, self._store = executor, store
        self._blank = Entry(backend, executor.endpoint, id, name, {})
        self._entry: Entry | None = None
        self._journalled = False
        self._in_doubt: dict[str, list[Any]] = {}  # writes that timed out, and may still land
        self.view: View | None = None

    def refresh(self) -> View:
        """Read the settings. Whatever we did not write ourselves is the owner's last word."""
        if self._entry is None:
            stored = self._store.get(self._blank.backend, self._blank.id)
            self._entry, self._journalled = stored or self._blank, stored is not None
        entry = self._entry
        now = self._executor.read(entry.id, {k: ours[-1] for k, ours in entry.ours.items() if ours})
        adopted = [self._adopt(entry, knob, value) for knob, value in now.items() if knob != DRIFT]
        if DRIFT in now and not (self.view and DRIFT in self.view.now):
            log.warning(
                "the kernel's limit differs from the engine's",
                extra={"instance": entry.name, "knob": ",".join(now[DRIFT])},
            )
        self.view = View(
            dict(entry.original),
            now,
            self._executor.limits(entry.original),
            self._executor.limits(now),
            (self.view.owner_changes if self.view else 0) + any(adopted),
        )
        return self.view

    def _adopt(self, entry: Entry, knob: str, value: Any) -> bool:
        """Whether `value` is a change by hand."""
        ours = entry.ours.get(knob, [])
        if value in ours:
            return False
        before = entry.original.setdefault(knob, value)
        if value != before:
            owners = self._executor.owners_value(knob, before, ours[-1], value) if ours else value
            entry.original[knob] = owners
            log.info(
                "changed by its owner", extra={"instance": entry.name, "knob": knob, "new": owners}
            )
        if knob in self._in_doubt or value != entry.original[knob]:
            self._settle(entry, knob, value)
        else:
            entry.ours.pop(knob, None)
        return bool(value != before)

    def _settle(self, entry: Entry, knob: str, value: Any) -> None:
        entry.ours[knob] = [*self._in_doubt.get(knob, ()), value]

    def audit(self) -> None:
        """Refresh, and keep the journal up with the owner."""
        self.refresh()
        if self._journalled and self._entry:
            self._store.put(self._entry)

    def apply(self, instance: Instance, target: Target, decided_on: View) -> None:
        view = self.refresh()
        entry = self._entry
        assert entry is not None
        if view.owner_changes != decided_on.owner_changes:
            return  # the target was decided without knowing of that change
        changes = self._executor.plan(instance, target, view.original, view.now)
        if not changes:
            return
        entry.name, ours_before = instance.name, dict(entry.ours)
        self._intend(entry, changes, view.now)
        self._store.put(entry)
        self._journalled = True
        try:
            self._executor.write(entry.id, changes)
        except RefusedError:
            entry.ours = ours_before  # the owner may yet set that very value
            self._store.put(entry)
            raise
        except EngineError as error:
            for knob, value in () if isinstance(error, DeferredError) else changes.items():
                self._in_doubt[knob] = [*self._in_doubt.get(knob, ()), value][-_MOST_UNCONFIRMED:]
            raise
        seen = self._executor.read(entry.id, {k: ours[-1] for k, ours in entry.ours.items()})
        missed = [knob for knob in changes if seen.get(knob, changes[knob]) != changes[knob]]
        for knob in changes.keys() - set(missed):
            self._settle(entry, knob, changes[knob])
        self.view = View(
            view.original, seen, view.owner_limits, self._executor.limits(seen), view.owner_changes
        )
        self._store.put(entry)
        if missed := missed + [knob for knob in seen.get(DRIFT, ()) if knob in changes]:
            raise EngineError(f"{missed[0]} was written as {changes[missed[0]]} without effect")

    def restore(self) -> list[str]:
        """Give back the owner's settings. Returns what is left different, for a later restore."""
        entry = self._entry or self._store.get(self._blank.backend, self._blank.id)
        if entry is None or (self._entry and not self._journalled):
            return []
        try:
            left = self._give_back()
        except GoneError:
            left = []
        if not left:
            self._store.delete(entry)
            self._journalled = False
        return left

    def _give_back(self) -> list[str]:
        view = self.refresh()
        entry = self._entry
        assert entry is not None
        changes, left = self._executor.way_back(entry.id, view.original, view.now)
        if not changes:
            return left
        # The owner's own values need no journal entry, so a full disk does not stop a restore.
        if any(value != view.original[knob] for knob, value in changes.items()):
            self._intend(entry, changes, view.now)
            self._store.put(entry)
        self._executor.write(entry.id, changes)
        seen = self._executor.read(entry.id, changes)
        self.view = View(
            view.original, seen, view.owner_limits, self._executor.limits(seen), view.owner_changes
        )
        missed = [knob for knob, value in changes.items() if seen.get(knob, value) != value]
        return left + [f"{knob} is {seen[knob]}, not {changes[knob]}" for knob in missed]

    @staticmethod
    def _intend(entry: Entry, changes: Settings, now: Settings) -> None:
        """A write that timed out may still land, so earlier intentions stay ours for a while."""
        for knob, value in changes.items():
            earlier = [old for old in entry.ours.get(knob, ()) if old not in (value, now.get(knob))]
            present = [now[knob]] if now.get(knob) in entry.ours.get(knob, ()) else []
            entry.ours[knob] = [*earlier[-_MOST_UNCONFIRMED:], *present, value]
