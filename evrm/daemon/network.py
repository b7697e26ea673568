"""Bandwidth shaping on a thread of its own, which is also what pyroute2 needs."""

import contextlib
import logging
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from evrm.backend import Backend, Entry, Sample, Store
from evrm.config.schema import Config, PoolConfig
from evrm.daemon.faults import Backoff
from evrm.daemon.meter import Meter
from evrm.errors import EvrmError, GoneError
from evrm.executor.tc import Shaper, ShaperBusyError, remove_all
from evrm.monitor.netdev import Port

log = logging.getLogger(__name__)

# The kernel's own records say what to remove, so the journal only says that there is something.
JOURNAL_ENTRY = Entry("tc", "", "shaper", "bandwidth shaping", {})
_RECHECK_S = 30.0
_REPAIR_S = 5.0


@dataclass(frozen=True)
class Wish:
    ports: tuple[Port, ...]
    rank: int
    rates: tuple[tuple[float, float], tuple[float, float]] | None  # None keeps them as they are


def remove_shaping(journal: Store) -> None:
    """Remove what this state folder's daemons left in the kernel, if the journal says any did."""
    if journal.get(JOURNAL_ENTRY.backend, JOURNAL_ENTRY.id):
        with contextlib.suppress(ShaperBusyError):  # a live shaper has cleared it already
            remove_all()
        journal.delete(JOURNAL_ENTRY)


class Network:
    def __init__(self, config: PoolConfig, journal: Store) -> None:
        self._exempting = bool(config.exempt_networks)
        self._shaper = Shaper(config.exempt_networks)
        self._thread = ThreadPoolExecutor(1, "shaper")
        self._round: Future[None] | None = None
        self._checked: dict[str, tuple[tuple[Port, ...], float]] = {}
        self._started = False
        self._read_s = 0.0
        self.backoff = Backoff()
        self.refusals: dict[str, str] = {}
        self.not_in_force: dict[str, str] = {}  # member key -> why its rates do not hold
        self.warnings: dict[str, str] = {}  # about the whole host, by subject
        self.meters: dict[str, Meter] = {}  # shaped traffic alone, where some is exempt
        journal.put(JOURNAL_ENTRY)  # even the probe makes a device
        if why := self._thread.submit(self._shaper.probe).result():
            self.close()
            raise EvrmError(f"cannot shape bandwidth: {why}; or leave net out of the pool")

    def submit(self, pool_bytes_s: float, wishes: Mapping[str, Wish]) -> None:
        """Skipped while the last round still runs; the next tick brings newer wishes anyway."""
        idle = self._round is None or self._round.done()
        if idle and self.backoff.ready(time.monotonic()) and (wishes or self._started):
            self._round = self._thread.submit(self._attempt, pool_bytes_s, wishes)

    def close(self, keep: bool = False) -> None:
        """`keep` leaves the qdiscs in place for a successor."""
        try:
            if not keep:
                self._thread.submit(self._shaper.close).result()
        finally:
            self._thread.shutdown()

    def _attempt(self, pool_bytes_s: float, wishes: Mapping[str, Wish]) -> None:
        try:
            self._apply(pool_bytes_s, wishes)
        except Exception as error:
            if not isinstance(error, EvrmError) and not self.backoff.fault:
                log.exception("unexpected failure while shaping")
            self.backoff.failed(str(error), time.monotonic())
        else:
            self.backoff.succeeded()

    def _apply(self, pool_bytes_s: float, wishes: Mapping[str, Wish]) -> None:
        self._shaper.set_pool(pool_bytes_s)
        self._started, now_s = True, time.monotonic()
        for key in [key for key in self._checked if key not in wishes]:
            self._shaper.detach(key)
            del self._checked[key]
            self.refusals.pop(key, None)
            self.meters.pop(key, None)
        # Reading the classes also repairs a damaged tree, and costs too much to do for no reason.
        if self._exempting or now_s - self._read_s > _REPAIR_S:
            self._read_s = now_s
            for key, (in_bytes, out_bytes) in self._shaper.sent_bytes().items():
                sample = Sample(now_s, net_in_bytes=in_bytes, net_out_bytes=out_bytes)
                if self._exempting:
                    self.meters.setdefault(key, Meter()).update(sample, now_s, _RECHECK_S)
        for key, wish in wishes.items():
            try:
                self._shape(key, wish, now_s)
            except GoneError:
                self._checked[key] = ((), now_s)
            except EvrmError as error:
                self.refusals[key] = str(error)

    def _shape(self, key: str, wish: Wish, now_s: float) -> None:
        ports, checked_s = self._checked.get(key, ((), 0.0))
        if wish.rates is None and key not in self.refusals:
            return
        if ports != wish.ports or now_s - checked_s > _RECHECK_S:
            self._checked[key] = (wish.ports, now_s)
            self._shaper.attach(key, wish.ports)
            self.refusals.pop(key, None)
        if wish.rates and key not in self.refusals:
            self._shaper.set(key, wish.rank, *wish.rates)


def open_network(backends: Sequence[Backend], journal: Store, config: Config) -> Network | None:
    """None where nothing is to be shaped."""
    by_tc = any(backend.name in ("docker", "libvirt") for backend in backends)
    return (
        Network(config.pool, journal) if config.pool.net and by_tc and not config.dry_run else None
    )
