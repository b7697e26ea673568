"""The daemon's life: start, timing, signals, requests and stop."""

import contextlib
import logging
import math
import os
import resource
import select
import signal
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from enum import Enum, auto
from pathlib import Path
from queue import SimpleQueue

from evrm import __version__
from evrm.backend import Backend
from evrm.calculator.model import ModelError
from evrm.calculator.policies import Threshold, make_policy
from evrm.calculator.state import Policy
from evrm.config.schema import Config
from evrm.daemon import control, handover, systemd
from evrm.daemon.controller import EVERYTHING, Controller
from evrm.daemon.journal import Journal
from evrm.daemon.locks import Claims, own_state_dir
from evrm.daemon.network import Network, remove_shaping
from evrm.daemon.restore import restore_all
from evrm.daemon.roster import CLAIMED
from evrm.daemon.snapshot import Observer, Snapshot
from evrm.daemon.writer import Writer
from evrm.errors import EvrmError
from evrm.logs import set_up_logging
from evrm.observe import open_observers

log = logging.getLogger(__name__)

_FIRST_TICK_S = 0.3
_LEAST_GUARD_GAP_S = 0.02
_DRAIN_S = 20.0
# A successor that differs in one of these would not find, or not keep, our journal's entries.
_NEEDS_RESTORE = ("backends", "dry_run", "state_dir", "docker", "libvirt", "kubernetes")
_NEEDS_RESTART = (*_NEEDS_RESTORE, "listen", "recording")


class Ending(Enum):
    RESTORED = auto()
    LEFT_DIFFERENT = auto()
    HANDED_OVER = auto()  # to a successor that somebody else starts
    RESTART = auto()  # to a successor that the caller must start


def load_policy(config: Config) -> tuple[Policy, str | None]:
    """The policy, and the fault if it is the fallback. A model that was named must work."""
    try:
        return make_policy(config.policy, config.model, config.objective), None
    except ModelError as error:
        if config.model and not config.model_fallback:
            raise
        return Threshold(), f"falling back to the threshold rule: {error}"


class Daemon:
    def __init__(
        self,
        load_config: Callable[[], Config],
        open_backends: Callable[[Config], Sequence[Backend]],
        state_dir: Path,
    ) -> None:
        self._load_config, self._open_backends = load_config, open_backends
        self._state_dir = state_dir
        self._observers: list[Observer] = []
        self._snapshot: Snapshot | None = None
        self._requests: SimpleQueue[tuple[control.Message, Future[control.Message]]] = SimpleQueue()
        self._stop = self._reload = self._restart_asked = False
        self._successor: Config | None = None
        self._wake_read, self._wake_write = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def run(self, duration_s: float = math.inf) -> Ending:
        """Everything that can be refused is refused before the first change."""
        config = self._load_config()
        set_up_logging(config.log)
        policy, policy_fault = load_policy(config)
        self._catch_signals()
        # Each container keeps about ten files open.
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        with ExitStack() as stack:
            backends = self._open_backends(config)
            for backend in backends:
                stack.callback(backend.executor.close)
                stack.callback(backend.monitor.close)
            stack.enter_context(own_state_dir(self._state_dir))
            self._journal = stack.enter_context(contextlib.closing(Journal(self._state_dir)))
            if self._journal.damaged:
                raise EvrmError(f"{self._journal.damaged[0]} is damaged; run `evrm restore` first")
            real = not config.dry_run and any(backend.name != "sim" for backend in backends)
            claims = stack.enter_context(contextlib.closing(Claims())) if real else None
            controller = Controller(config, policy, backends, self._journal, Writer(), claims)
            self._controller, controller.policy_fault = controller, policy_fault
            self._admit()
            self._observers = open_observers(config, self._state_dir)
            for observer in self._observers:
                stack.callback(observer.close)
            stack.enter_context(control.serving(self._state_dir, self._answer))
            controller.network = self._open_network(config)
            if controller.network is None and not config.dry_run:
                remove_shaping(self._journal)
            self._announce(config)
            try:
                self._loop(duration_s)
            finally:
                ending = self._finish(claims)
        return ending

    def _admit(self) -> None:
        controller = self._controller
        if not controller.config.dry_run:
            controller.roster.adopt_leftovers()
        controller.roster.update(controller.config)
        for refused in controller.roster.refused.values():
            if refused.reason == CLAIMED:
                raise EvrmError(f"{refused.name}: {refused.reason}")
        handover.load(controller, self._state_dir)

    def _open_network(self, config: Config) -> Network | None:
        by_tc = any(backend.name in ("docker", "libvirt") for backend in self._controller.backends)
        if config.pool.net and by_tc and not config.dry_run:
            return Network(config.pool, self._journal)
        return None

    def _announce(self, config: Config) -> None:
        controller = self._controller
        fields = {
            "version": __version__,
            "backends": ",".join(backend.name for backend in controller.backends),
            "instances": len(controller.roster.members),
            "policy": controller.policy.name,
            "objective": config.objective,
            "lend_spare": config.refinement.lend_spare,
            "dry_run": config.dry_run,
            "state_dir": self._state_dir,
        }
        log.info("started", extra=fields)
        for setting in ("overcommit", "hard_shrink"):
            if getattr(config.refinement, setting):
                log.warning(
                    f"{setting} is on: it can cause an OOM kill that would not happen without"
                )

    def _loop(self, duration_s: float) -> None:
        controller = self._controller
        controller.read()
        now_s = looked_s = time.monotonic()
        end_s, tick_s = now_s + duration_s, now_s + _FIRST_TICK_S
        poller = self._poller({})
        systemd.notify("READY=1")
        while not (self._stop or self._successor) and now_s < end_s:
            guard, interval_s = controller.config.guard, controller.config.interval
            look_s = looked_s + (guard.interval if guard.enable else 0.25)
            events = poller.poll(max(min(tick_s, look_s, end_s) - time.monotonic(), 0) * 1000)
            for fd, _ in events:
                if not _drain(fd):
                    poller.unregister(fd)
            if events:
                self._serve_requests()
                # An alarm that keeps ringing must not turn the loop into a spin.
                time.sleep(max(looked_s + _LEAST_GUARD_GAP_S - time.monotonic(), 0))
            if (now_s := time.monotonic()) >= tick_s:
                self._tick()
                missed = int((time.monotonic() - tick_s) / interval_s)
                if missed:
                    controller.missed_ticks += missed
                    log.warning("ticks were missed", extra={"count": missed})
                tick_s += interval_s * (1 + missed)
                poller = self._poller(controller.alarm_fds() if guard.enable else {})
            if events or now_s >= look_s - _LEAST_GUARD_GAP_S:
                looked_s = now_s
                controller.guard() if guard.enable else controller.writer.submit()

    def _tick(self) -> None:
        snapshot = self._snapshot = self._controller.tick()
        for observer in list(self._observers):
            try:
                observer.on_tick(snapshot)
            except Exception:  # managing matters more than watching
                log.exception("an observer failed and is switched off")
                self._observers.remove(observer)
        systemd.notify("WATCHDOG=1")

    def _poller(self, alarms: dict[int, int]) -> select.poll:
        poller = select.poll()
        for fd, mask in {self._wake_read: select.POLLIN, **alarms}.items():
            poller.register(fd, mask)
        return poller

    def _catch_signals(self) -> None:
        def caught(number: int, _frame: object) -> None:
            self._reload |= number == signal.SIGHUP
            self._restart_asked |= number == signal.SIGUSR2
            self._stop |= number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT)

        for name in ("SIGTERM", "SIGINT", "SIGQUIT", "SIGHUP", "SIGUSR2"):
            signal.signal(getattr(signal, name), caught)
        signal.set_wakeup_fd(self._wake_write, warn_on_full_buffer=False)

    def _answer(self, request: control.Message) -> control.Message:
        """On the control thread. Whatever changes something is passed to the loop."""
        if request["command"] == "status":
            deadline_s = time.monotonic() + 5
            while self._snapshot is None and time.monotonic() < deadline_s:
                time.sleep(0.02)
            if self._snapshot is None:
                raise EvrmError("the daemon is still starting; try again in a moment")
            return {**self._snapshot.to_json(), "pid": os.getpid(), "version": __version__}
        reply: Future[control.Message] = Future()
        self._requests.put((request, reply))
        os.write(self._wake_write, b"\0")
        try:
            return reply.result(timeout=8)
        except TimeoutError:
            reply.cancel()
            raise EvrmError(
                "the daemon's loop is stuck, so nothing was done; see its log"
            ) from None

    def _serve_requests(self) -> None:
        if self._reload:
            self._reload = False
            with contextlib.suppress(EvrmError):
                self._reload_config()
        if self._restart_asked:
            self._restart_asked = False
            try:
                self._prepare_restart()
            except EvrmError as error:
                log.error(f"not restarting: {error}")
        while not self._requests.empty():
            request, reply = self._requests.get()
            if not reply.set_running_or_notify_cancel():
                continue
            try:
                reply.set_result(self._carry_out(request))
            except (EvrmError, KeyError) as error:
                reply.set_exception(error)

    def _carry_out(self, request: control.Message) -> control.Message:
        command = request["command"]
        if command in ("pause", "resume"):
            self._pause(request.get("name"), command == "pause")
        elif command == "reload":
            self._reload_config()
        elif command == "restart":
            self._prepare_restart()
        else:
            raise KeyError(command)
        return {"paused": sorted(self._controller.paused)}

    def _prepare_restart(self) -> None:
        """A successor that cannot start would strand everybody."""
        config = self._load_config()
        load_policy(config)
        self._successor = config

    def _pause(self, name: str | None, pause: bool) -> None:
        controller = self._controller
        names = {member.instance.name for member in controller.roster.members.values()}
        paused = controller.paused
        if name is not None and name not in names | paused - {EVERYTHING}:
            raise EvrmError(f"no managed instance is called {name!r}; see `evrm status`")
        if pause:
            paused |= {name or EVERYTHING}
        elif name is None:
            paused = frozenset()
        else:
            paused = frozenset(names if EVERYTHING in paused else paused) - {name}
        controller.pause(paused)
        log.info("paused" if pause else "resumed", extra={"instance": name or "all"})

    def _reload_config(self) -> None:
        controller, old = self._controller, self._controller.config
        try:
            new = self._load_config()
            for key in _NEEDS_RESTART:
                if getattr(new, key) != getattr(old, key):
                    raise EvrmError(f"a change of {key} needs `evrm restart`")
            policy, policy_fault = load_policy(new)
            shaping = [(bool(c.pool.net), c.pool.exempt_networks) for c in (old, new)]
            if shaping[0] != shaping[1]:
                self._replace_network(old, new)
        except EvrmError as error:
            log.error(f"keeping the old settings: {error}")
            raise EvrmError(f"keeping the old settings: {error}") from None
        controller.configure(new, policy)
        controller.policy_fault = policy_fault
        set_up_logging(new.log)
        log.info("reloaded", extra={"policy": policy.name})

    def _replace_network(self, old: Config, new: Config) -> None:
        controller = self._controller
        if controller.network:  # it holds the lock that the new one needs
            controller.network.close()
            controller.network = None
        try:
            controller.network = self._open_network(new)
        except EvrmError:
            controller.network = self._open_network(old)
            raise

    def _finish(self, claims: Claims | None) -> Ending:
        controller = self._controller
        config, successor = controller.config, None if self._stop else self._successor
        systemd.notify("RELOADING=1" if successor else "STOPPING=1")
        controller.writer.close(_DRAIN_S)
        executors = {backend.name: backend.executor for backend in controller.backends}
        if successor:
            keep = all(getattr(successor, key) == getattr(config, key) for key in _NEEDS_RESTORE)
        else:
            keep = (
                self._stop
                and not config.dry_run
                and any(e.restarting() for e in executors.values())
            )
        try:
            if controller.network:
                controller.network.close(keep)
            if keep:
                handover.save(controller, self._state_dir)
        except EvrmError as error:
            log.warning(str(error))
        if keep:
            log.info("leaving the allocations to a successor")
            return Ending.RESTART if successor else Ending.HANDED_OVER
        outcomes = [] if config.dry_run else restore_all(self._journal, executors, config, claims)
        for outcome in outcomes:
            for line in outcome.left_different:
                log.warning(f"{outcome.name}: {line}; run `evrm restore` later")
        unfinished = sum(bool(outcome.left_different) for outcome in outcomes)
        log.info("stopped", extra={"restored": len(outcomes) - unfinished})
        if successor:
            return Ending.RESTART
        return Ending.LEFT_DIFFERENT if unfinished else Ending.RESTORED


def _drain(fd: int) -> bool:
    """Take the event off a pipe, an eventfd or a cgroup file. False if it has gone for good."""
    try:
        with contextlib.suppress(OSError):
            os.lseek(fd, 0, os.SEEK_SET)
        os.read(fd, 4096)
    except BlockingIOError:
        pass
    except OSError:
        return False
    return True
