"""One tick, and one look of the guard. Timing and signals are in `lifecycle`."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from evrm.backend import Backend, Sample, Store
from evrm.calculator import guard, shortage
from evrm.calculator.decision import LEAST_CORES, Decision, Refinement
from evrm.calculator.policies import Threshold
from evrm.calculator.refine import refine
from evrm.calculator.state import KERNEL_LENDS, Array, History, HostState, Mask, Policy
from evrm.calculator.takeover import CAUSES, takeovers
from evrm.config.schema import Config
from evrm.daemon import applier
from evrm.daemon.assemble import assemble, pin
from evrm.daemon.faults import Faults
from evrm.daemon.locks import Claims
from evrm.daemon.member import Member
from evrm.daemon.network import Network
from evrm.daemon.pool import Pool
from evrm.daemon.roster import Roster
from evrm.daemon.snapshot import Change, Row, Snapshot, Weight
from evrm.daemon.weighing import Weighing
from evrm.daemon.writer import Job, Kind, Writer
from evrm.monitor import host
from evrm.resources import CPU, MEMORY, NET_IN, NET_OUT, RESOURCES

log = logging.getLogger(__name__)

EVERYTHING = ""  # in `paused`: all instances
_STALE_TICKS = 3.5
_STRANDED_TICKS = 30
_NOTHING = "nothing is opted in; label an instance evrm.enable=true, or pass --manage GLOB"


class Controller:
    def __init__(
        self,
        config: Config,
        policy: Policy,
        backends: Sequence[Backend],
        journal: Store,
        writer: Writer,
        claims: Claims | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.backends, self.writer, self._clock = backends, writer, clock
        self.roster = Roster(backends, journal, writer, claims)
        self.network: Network | None = None
        self.history = History(1, 0)
        self.slots: dict[str, int] = {}  # member key -> its slot in the history
        self.paused: frozenset[str] = frozenset()  # instance names
        self.policy_fault: str | None = None
        self.missed_ticks = 0
        self._pool, self._cores, self._faults = Pool(backends), host.cores(), Faults()
        self._weighing = Weighing()
        self._unseated: dict[str, dict[str, Array]] = {}  # history of members that are not ready
        self._ready: list[Member] = []
        self._state: HostState | None = None
        self._rescued: set[tuple[Member, int]] = set()
        self._beyond_help: set[Member] = set()  # no CPU that the guard could give would help
        self._changes: list[Change] = []
        self._short: dict[str, str] = {}
        self._ticks = 0
        self.configure(config, policy)

    def configure(self, config: Config, policy: Policy) -> None:
        self.config, self.policy, rules = config, policy, config.refinement
        self._settings = Refinement(
            lend_spare=rules.lend_spare,
            overcommit=rules.overcommit,
            dead_band=rules.dead_band,
            shrink_step=rules.shrink_step,
            memory_shrink_step=rules.memory_shrink_step,
            reserve_bytes=rules.reserve,
            horizon_s=max(2 * config.interval, 2.0),
            least_cores=LEAST_CORES,
        )
        self.roster.reconsider()

    def pause(self, names: frozenset[str]) -> None:
        """At once: queued writes are dropped, and the guard waits for the next tick."""
        self.paused, self._state = names, None
        for member in self._ready:
            if not names.isdisjoint((EVERYTHING, member.instance.name)):
                self.writer.cancel(member.key)

    def read(self) -> list[Member]:
        """Follow the roster and take everybody's figures."""
        self.roster.update(self.config)
        if not self.config.dry_run:
            self._free_the_stranded()
        members, now_s = list(self.roster.members.values()), self._clock()
        applier.audit(members, self.writer, self.config)
        stale_after_s = _STALE_TICKS * max(self.config.interval, 1.0)
        for member in members:
            member.meter.update(
                _safely(member.backend.monitor.sample, member), now_s, stale_after_s
            )
            paused = not self.paused.isdisjoint((EVERYTHING, member.instance.name))
            hold = member.instance.on_hold or member.backend.monitor.fault
            member.on_hold = "paused; `evrm resume` goes on" if paused else hold
        self._weighing.read(members)
        return members

    def tick(self) -> Snapshot:
        started_s, now_unix_s, config = time.perf_counter(), time.time(), self.config
        members = self.read()
        # One that has restarted keeps its slot and share until it has figures again.
        ready = self._ready = [m for m in members if m.ready or m.decided_on]
        self._seat(ready)
        pool = self._pool.sizes(config.pool, members)
        pin(ready, self._cores)
        self._weighing.judge(ready, pool[CPU], config, self._clock())
        seen = assemble(ready, pool, config, self.network, now_unix_s)
        state = self._as_if_applied(seen)
        self.history.push(state)
        proposed, takeover = self._propose(state)

        # The last second's average is no reason to undo a rescue from a moment ago.
        pressure = state.pressure.copy()
        for member, resource in self._rescued:
            if resource != MEMORY and (slot := self.slots.get(member.key)) is not None:
                pressure[0, resource, slot] = 1.0
        self._rescued.clear()
        self._beyond_help = {member for member in ready if not member.needs_quota}
        decision = refine(
            proposed, replace(state, pressure=pressure), self.history.peak, self._settings
        )
        deciders = [Threshold.name if cause else self.policy.name for cause in takeover]
        decided = self._adopt(state, decision, deciders)
        if config.guard.enable:  # bandwidth is read only once a tick, so its rescue comes here
            decided = self._rescue(decided, KERNEL_LENDS & (state.pressure > 0))
        self._state = decided
        short = shortage.advice(decision, state, self.history, [m.instance.name for m in ready])
        if not config.dry_run:
            self._apply(ready, state, short)
        self.roster.see_off(config.dry_run)

        self._ticks += 1
        changes, self._changes = self._changes, []
        rows = [_row(*each, self.network) for each in zip(ready, deciders, takeover, strict=True)]
        faults = self._current_faults(state, takeover) | _not_in_force(rows)
        self._faults.update(faults | _about("shortage of", short))
        return Snapshot(
            now_unix_s,
            self.policy.name,
            config.dry_run,
            rows,
            seen,
            proposed,
            decided.share,
            decided.ceiling,
            changes,
            list(self.roster.refused.values()),
            self._faults.current,
            short,
            time.perf_counter() - started_s,
            self._ticks,
            self.missed_ticks,
        )

    def guard(self) -> None:
        """Look at the last moments, and rescue whoever cannot wait for the next tick."""
        self.writer.submit()
        now_s, stirring, outgrown, used_cores = self._clock(), False, False, 0.0
        stale_after_s, favour_lost = max(_STALE_TICKS * self.config.guard.interval, 1.0), False
        for member in self._ready:
            meter = member.fast_meter
            sample = _safely(member.backend.monitor.glance, member)
            if meter.skip_if_still(sample, now_s):
                continue
            meter.update(sample, now_s, stale_after_s)
            favour_lost |= bool(sample and member.standing.observe(sample.time_s, sample.cpu_s))
            cores = meter.usage[CPU]
            used_cores += cores if cores > 0 else 0
            stirring |= meter.growth_bytes_s > 0 or meter.pressure[MEMORY] > 0
            if member not in self._beyond_help:
                stirring |= cores >= guard.NEARLY * member.ceiling[CPU] or meter.pressure[CPU] > 0
                outgrown |= cores > member.share[CPU]
        # On a quiet host this is all, and it costs one small read per instance.
        if (state := self._state) is not None:
            if favour_lost:
                self._weighing.reweigh(now_s)
                if not self.config.dry_run:
                    applier.write(self._ready, state, self.writer, rescue=True)
            full = used_cores >= guard.NEARLY * state.pool[0, CPU, 0]
            if stirring or (outgrown and full):
                self._look_closely(state)

    def alarm_fds(self) -> dict[int, int]:
        fds: dict[int, int] = {}
        for member in self._ready:
            if view := member.ledger.view:
                fds |= member.backend.monitor.alarm_fds(member.instance, view.limits.memory_bytes)
        return fds

    def _look_closely(self, last: HostState) -> None:
        meters = [member.fast_meter for member in self._ready]
        fast = np.array([meter.usage for meter in meters]).T[None]
        seen: Mask = ~np.isnan(fast)
        state = replace(
            last,
            usage=np.where(seen, fast, last.usage),
            pressure=np.array([meter.pressure for meter in meters]).T[None],
            growth_bytes_s=np.fmax([[[m.growth_bytes_s for m in meters]]], last.growth_bytes_s),
            held_bytes=np.fmax([[[m.raises.unseen_bytes for m in self._ready]]], last.held_bytes),
        )
        state = self._as_if_applied(state)
        alarm = guard.alarms(state, self._settings) & seen
        rescued = self._rescue(state, alarm)
        if rescued is state:
            self._beyond_help.update(self._ready[i] for i in np.flatnonzero(alarm[0, CPU]))
        else:
            self._state = replace(last, share=rescued.share, ceiling=rescued.ceiling)
            if not self.config.dry_run:
                applier.write(self._ready, state, self.writer, rescue=True)

    def _rescue(self, state: HostState, alarm: Mask) -> HostState:
        """Gives `state` itself when nobody could be grown."""
        if not alarm.any():
            return state
        decision = guard.rescue(alarm, state, self._settings)
        grown = alarm & ((decision.share > state.share) | (decision.ceiling > state.ceiling))
        if not grown.any():
            return state
        self._rescued.update((self._ready[i], r) for r, i in np.argwhere(grown[0]).tolist())
        return self._adopt(state, decision, ["guard"] * len(self._ready))

    def _adopt(self, state: HostState, decision: Decision, deciders: Sequence[str]) -> HostState:
        self._changes += applier.record(self._ready, state, decision, deciders, self.config.dry_run)
        return replace(state, share=decision.share, ceiling=decision.ceiling)

    def _free_the_stranded(self) -> None:
        """A shrunken guest whose figures have stopped would never be seen to need more."""
        for member in list(self.roster.members.values()):
            view = member.ledger.view
            shrunk = view and view.limits.memory_bytes < view.owner_limits.memory_bytes
            stranded = shrunk and MEMORY in member.instance.refusals and not member.on_hold
            member.stranded_ticks = member.stranded_ticks + 1 if stranded else 0
            if member.stranded_ticks > _STRANDED_TICKS and member.instance.balloon:
                self.roster.start_over(member)

    def _as_if_applied(self, state: HostState) -> HostState:
        """In a dry run the owner's quota goes on throttling, however high a share we advise."""
        if not self.config.dry_run:
            return state
        return replace(state, pressure=state.pressure * ~(state.share > 1.5 * state.usage))

    def _seat(self, members: Sequence[Member]) -> None:
        keys = [member.key for member in members]
        if keys == list(self.slots):
            return
        before, self.slots = self.slots, {key: slot for slot, key in enumerate(keys)}
        # After a restart, a member can have a history before it has figures.
        self._unseated |= {k: self.history.copy_of(before[k]) for k in before.keys() - set(keys)}
        self.history.rearrange([before.get(key, -1) for key in keys])
        for key in list(self._unseated):
            if key in self.slots:
                self.history.put_back(self.slots[key], self._unseated.pop(key))
            elif key not in self.roster.members:
                del self._unseated[key]

    def _propose(self, state: HostState) -> tuple[Array, list[int]]:
        """The proposal, and for each instance why the rule decides for it instead (or 0)."""
        if not self.slots:
            return state.share, []
        with np.errstate(all="ignore"):
            proposed = self.policy.propose(state, self.history)
            if self.policy.name != "ddpg":
                return proposed, [0] * len(self.slots)
            causes = takeovers(proposed, state, self.history)
            if causes.any():
                proposed = np.where(causes, Threshold().propose(state, self.history), proposed)
        return proposed, causes[0, 0].tolist()

    def _apply(self, members: Sequence[Member], state: HostState, short: dict[str, str]) -> None:
        applier.write(members, state, self.writer)
        applier.reclaim(members, float(state.pool[0, MEMORY, 0]), self.writer)
        if self.network:
            applier.shape(members, float(state.pool[0, NET_IN, 0]), self.network)
        if short.keys() != self._short.keys():
            text = "; ".join(short.values()) or None
            self.writer.submit(
                Job(backend.name, Kind.READ, partial(backend.executor.announce_shortage, text))
                for backend in self.backends
            )
        self._short = short

    def _current_faults(self, state: HostState, takeover: Sequence[int]) -> dict[str, str]:
        roster = self.roster
        faults = {backend.name: backend.monitor.fault for backend in self.backends}
        faults["model"] = self.policy_fault
        faults["tc"] = self.network.backoff.fault if self.network else None
        if not (roster.members or roster.refused):
            faults["opt-in"] = _NOTHING
        for refused in roster.refused.values():
            faults[refused.name] = f"{refused.name} is not managed: {refused.reason}"
        for member in (*roster.members.values(), *roster.leaving.values()):
            if fault := member.fault or member.pin_refusal:
                faults[member.instance.name] = f"{member.instance.name}: {fault}"
            if warning := member.backend.executor.warning(member.instance.id):
                faults[f"update of {member.instance.name}"] = f"{member.instance.name}: {warning}"
        for member, cause in zip(self._ready, takeover, strict=True):
            if cause:
                name = member.instance.name
                faults[f"policy of {name}"] = f"the rule decides for {name}: {CAUSES[cause]}"
        faults |= self.network.warnings if self.network else {}
        faults |= _about("minimums of", shortage.warnings(state))
        return {subject: text for subject, text in faults.items() if text}


def _about(prefix: str, texts: dict[str, str]) -> dict[str, str]:
    return {f"{prefix} {resource}": text for resource, text in texts.items()}


def _not_in_force(rows: Sequence[Row]) -> dict[str, str]:
    return {
        f"{RESOURCES[resource]} of {row.name}": (
            f"{row.name}: its {RESOURCES[resource]} limit is not in force: {why}"
        )
        for row in rows
        for resource, why in row.not_in_force.items()
    }


def _safely(read: Callable[..., Sample | None], member: Member) -> Sample | None:
    try:
        return read(member.instance)
    except Exception:  # one instance's figures are unknown; the others go on
        log.debug("cannot read", exc_info=True, extra={"instance": member.instance.name})
        return None


def _row(member: Member, policy: str, takeover: int, network: Network | None) -> Row:
    view, instance = member.ledger.view or member.decided_on, member.instance
    assert view is not None
    notes = (*member.notes, CAUSES.get(takeover))
    unshaped = network.not_in_force.get(member.key) if network else None
    weighed = member.backend.monitor.weights and CPU not in member.left_alone
    return Row(
        instance.id,
        instance.name,
        member.backend.name,
        policy,
        tuple(
            member.left_alone.get(r) or member.on_hold or member.reasons[r]
            for r in range(len(RESOURCES))
        ),
        tuple(note for note in notes if note),
        member.on_hold,
        member.fault,
        view.limits,
        view.owner_limits,
        {**view.not_in_force, **(dict.fromkeys((NET_IN, NET_OUT), unshaped) if unshaped else {})},
        Weight(member.weight, member.weight_reason) if weighed else None,
    )
