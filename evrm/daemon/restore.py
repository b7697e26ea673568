"""Giving every owner's settings back: at a stop, and from the journal alone after a crash."""

from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from evrm.backend import Entry, Executor, Store
from evrm.backends import open_executor
from evrm.config.schema import Config
from evrm.daemon.ledger import Ledger
from evrm.daemon.locks import Claims
from evrm.daemon.network import JOURNAL_ENTRY, remove_shaping
from evrm.errors import EvrmError

# Guests go one by one, since each must see the free memory that the last one left.
_AT_ONCE = {"docker": 8, "kubernetes": 16}


@dataclass(frozen=True)
class Outcome:
    name: str
    backend: str
    left_different: list[str]


def restore_all(
    journal: Store,
    executors: Mapping[str, Executor],
    config: Config,
    claims: Claims | None = None,
) -> list[Outcome]:
    """`executors` are those already open, by backend; the journal may name other engines too."""
    outcomes = []
    for backend, executor in executors.items():
        if executor.store:
            outcomes += _restore(
                executor.store.entries(), executor, executor.store, claims, backend
            )
    by_engine: dict[tuple[str, str], list[Entry]] = {}
    for entry in journal.entries():
        by_engine.setdefault((entry.backend, entry.endpoint), []).append(entry)
    for (backend, endpoint), entries in sorted(by_engine.items()):
        try:
            if backend == JOURNAL_ENTRY.backend:
                remove_shaping(journal)
                outcomes.append(Outcome(JOURNAL_ENTRY.name, backend, []))
            elif backend == "sim" and backend not in executors:
                for entry in entries:  # that host ended with its daemon
                    journal.delete(entry)
            elif backend in executors and executors[backend].endpoint == endpoint:
                outcomes += _restore(entries, executors[backend], journal, claims, backend)
            else:
                executor = open_executor(backend, config, endpoint)
                outcomes += _restore(entries, executor, journal, claims, backend)
                executor.close()
        except EvrmError as error:
            outcomes += [Outcome(entry.name, backend, [str(error)]) for entry in entries]
    return outcomes


def _restore(
    entries: Iterable[Entry], executor: Executor, store: Store, claims: Claims | None, backend: str
) -> list[Outcome]:
    def one(entry: Entry) -> Outcome:
        try:
            if claims and not claims.take(f"{backend}/{entry.id}"):
                raise EvrmError("another evrm manages it now; stop that one first")
            left = Ledger(backend, executor, store, entry.id, entry.name).restore()
        except EvrmError as error:
            left = [str(error)]
        return Outcome(entry.name, backend, left)

    done: list[Outcome] = []
    waiting = list(entries)
    with ThreadPoolExecutor(_AT_ONCE.get(backend, 1)) as threads:
        # What one gives back may be the room that another needed, so go round while that helps.
        while True:
            tried = list(zip(waiting, threads.map(one, waiting), strict=True))
            done += [outcome for _, outcome in tried if not outcome.left_different]
            stuck = [(entry, outcome) for entry, outcome in tried if outcome.left_different]
            if len(stuck) in (0, len(waiting)):
                return done + [outcome for _, outcome in stuck]
            waiting = [entry for entry, _ in stuck]
