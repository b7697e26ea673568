"""The daemon's life: start, timing, signals and stop."""

import contextlib
import logging
import math
import os
import resource
import select
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from enum import Enum, auto
from functools import partial
from pathlib import Path

from evrm import __version__
from evrm.backend import Backend
from evrm.config.schema import Config
from evrm.daemon import control, handover, systemd
from evrm.daemon.controller import Controller
from evrm.daemon.journal import Journal
from evrm.daemon.locks import Claims, own_state_dir
from evrm.daemon.network import open_network, remove_shaping
from evrm.daemon.policy import load_policy
from evrm.daemon.requests import NEEDS_RESTORE, Requests
from evrm.daemon.restore import restore_all
from evrm.daemon.roster import CLAIMED
from evrm.daemon.snapshot import Observer
from evrm.daemon.writer import Writer
from evrm.errors import EvrmError
from evrm.logs import set_up_logging
from evrm.observe import open_observers

log = logging.getLogger(__name__)

_FIRST_TICK_S = 0.3
_LEAST_GUARD_GAP_S = 0.02
_DRAIN_S = 20.0
_COMMANDS: dict[int, str] = {signal.SIGHUP: "reload", signal.SIGUSR2: "restart"}


class Ending(Enum):
    RESTORED = auto()
    LEFT_DIFFERENT = auto()
    HANDED_OVER = auto()  # to a successor that somebody else starts
    RESTART = auto()  # to a successor that the caller must start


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
        self._stop = False
        self._signalled: list[str] = []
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
            wake_loop = partial(os.write, self._wake_write, b"\0")
            self._requests = Requests(controller, self._journal, self._load_config, wake_loop)
            stack.enter_context(control.serving(self._state_dir, self._requests.answer))
            controller.network = open_network(backends, self._journal, config)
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
        for setting in config.refinement.risks:
            log.warning(
                f"{setting} is on: it can cause an OOM kill that would not happen otherwise"
            )

    def _loop(self, duration_s: float) -> None:
        controller = self._controller
        controller.read()
        now_s = looked_s = time.monotonic()
        end_s, tick_s = now_s + duration_s, now_s + _FIRST_TICK_S
        poller = self._poller({})
        systemd.notify("READY=1")
        while not (self._stop or self._requests.successor) and now_s < end_s:
            guard, interval_s = controller.config.guard, controller.config.interval
            look_s = looked_s + (guard.interval if guard.enable else 0.25)
            events = poller.poll(max(min(tick_s, look_s, end_s) - time.monotonic(), 0) * 1000)
            for fd, _ in events:
                if not _drain(fd):
                    poller.unregister(fd)
            if events:
                self._requests.serve(self._signalled)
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
        snapshot = self._requests.snapshot = self._controller.tick()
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
            if number in _COMMANDS:
                self._signalled.append(_COMMANDS[number])
            else:
                self._stop = True

        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, *_COMMANDS):
            signal.signal(number, caught)
        signal.set_wakeup_fd(self._wake_write, warn_on_full_buffer=False)

    def _finish(self, claims: Claims | None) -> Ending:
        controller = self._controller
        config, successor = controller.config, None if self._stop else self._requests.successor
        systemd.notify("RELOADING=1" if successor else "STOPPING=1")
        controller.writer.close(_DRAIN_S)
        executors = {backend.name: backend.executor for backend in controller.backends}
        if successor:
            keep = all(getattr(successor, key) == getattr(config, key) for key in NEEDS_RESTORE)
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
