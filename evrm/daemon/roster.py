"""Who is managed: following instances as they come, change, opt in or out, and go."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from evrm.backend import Backend, Instance, Store
from evrm.config.instance import Terms, terms_for
from evrm.config.schema import Config
from evrm.daemon.ledger import Ledger
from evrm.daemon.locks import Claims
from evrm.daemon.member import Member
from evrm.daemon.meter import Meter
from evrm.daemon.writer import Job, Kind, Writer
from evrm.errors import EvrmError

log = logging.getLogger(__name__)

MAX_INSTANCES = 2000
CLAIMED = "another evrm manages it; stop that one, or narrow --manage"
_RESTORE_TRIES = 10  # about four minutes; what is left then waits for a stop or `evrm restore`
_NO_TERMS = Terms(0, 0, (), ())


@dataclass(frozen=True)
class Refused:
    """An instance that asks to be managed and is not."""

    name: str
    backend: str
    reason: str


class Roster:
    def __init__(
        self, backends: Sequence[Backend], journal: Store, writer: Writer, claims: Claims | None
    ) -> None:
        self._backends, self._journal, self._writer, self._claims = (
            backends,
            journal,
            writer,
            claims,
        )
        self.members: dict[str, Member] = {}
        self.refused: dict[str, Refused] = {}
        self.leaving: dict[str, Member] = {}  # no longer managed, and not yet restored
        self._seen: dict[str, Instance] = {}
        self._started = False

    def adopt_leftovers(self) -> None:
        """Take on what a crashed run left changed, to be restored unless it is managed again."""
        for backend in self._backends:
            for entry in (backend.executor.store or self._journal).entries():
                ours = (entry.backend, entry.endpoint) == (backend.name, backend.executor.endpoint)
                if ours and self._claim(f"{entry.backend}/{entry.id}"):
                    member = self._new_member(backend, Instance(entry.id, entry.name), _NO_TERMS)
                    self.leaving[member.key] = member

    def reconsider(self) -> None:
        """The config has changed."""
        self._seen.clear()

    def update(self, config: Config) -> None:
        present = {}
        for backend in self._backends:
            for instance in backend.monitor.instances():
                key = f"{backend.name}/{instance.id}"
                present[key] = instance
                if self._seen.get(key) is not instance or key in self.refused:
                    self._consider(key, backend, instance, config)
        self._seen, self._started = present, True
        for key in [key for key in self.members if key not in present]:
            self._dismiss(key)
        self.refused = {key: why for key, why in self.refused.items() if key in present}

    def see_off(self, dry_run: bool) -> None:
        """Restore those that are leaving. A stopped container would keep our limits otherwise."""
        jobs = []
        for key, member in list(self.leaving.items()):
            if self._writer.busy(key):
                continue
            if dry_run or member.left_different == []:
                del self.leaving[key]
                self._seen.pop(key, None)
                if self._claims:
                    self._claims.release(key)
            elif member.returns_after_restore and member.backoff.fault:
                member.returns_after_restore = False
                self._seen.pop(key, None)
            elif member.backoff.failures < _RESTORE_TRIES and member.backoff.ready(
                time.monotonic()
            ):
                jobs.append(Job(key, Kind.SHRINK, partial(member.attempt, member.restore)))
        self._writer.submit(jobs)

    def start_over(self, member: Member) -> None:
        """The way to give one resource back: restore them all, then manage it afresh."""
        self._dismiss(member.key)
        member.returns_after_restore = True

    def _consider(self, key: str, backend: Backend, instance: Instance, config: Config) -> None:
        self.refused.pop(key, None)
        member = self.members.get(key)
        try:
            terms = terms_for(instance, config)
            if terms and not member and len(self.members) >= MAX_INSTANCES:
                raise EvrmError(f"one daemon manages at most {MAX_INSTANCES} instances")
            if terms and not member and not self._claim(key):
                raise EvrmError(CLAIMED)
        except EvrmError as error:
            self.refused[key], terms = Refused(instance.name, backend.name, str(error)), None
        if terms is None:
            if member:
                self._dismiss(key)
        elif member and _switches_off(member.terms, terms):
            self.start_over(member)
        elif member is None:
            if key in self.leaving and self.leaving[key].returns_after_restore:
                return
            member = self.members[key] = self._new_member(backend, instance, terms)
            if returning := self.leaving.pop(key, None):
                self._writer.cancel(key)
                member.ledger = returning.ledger
                member.ledger.view = None
            level = logging.INFO if self._started else logging.DEBUG
            log.log(level, "managing", extra={"instance": instance.name, "backend": backend.name})
        else:
            before, member.instance, member.terms = member.instance, instance, terms
            if instance.started_at_s != before.started_at_s:
                member.meter, member.fast_meter, member.restarted = Meter(), Meter(), True
                member.ledger.view = None
            if (instance.revision, instance.started_at_s) != (before.revision, before.started_at_s):
                member.audit_due_s = 0.0

    def _new_member(self, backend: Backend, instance: Instance, terms: Terms) -> Member:
        store = backend.executor.store or self._journal
        ledger = Ledger(backend.name, backend.executor, store, instance.id, instance.name)
        return Member(backend, instance, terms, ledger)

    def _claim(self, key: str) -> bool:
        return self._claims is None or self._claims.take(key)

    def _dismiss(self, key: str) -> None:
        member = self.leaving[key] = self.members.pop(key)
        member.left_different = None
        member.backoff.succeeded()
        self._writer.cancel(key)
        member.backend.monitor.release(member.instance)
        log.info("no longer managing", extra={"instance": member.instance.name})


def _switches_off(before: Terms, after: Terms) -> bool:
    pairs = zip(before.resources, after.resources, strict=True)
    return any(old.enable and not new.enable for old, new in pairs)
