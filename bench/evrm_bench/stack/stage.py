"""A stack's containers, which stay up for all its runs, and each contender's part in a run."""

import contextlib
import fcntl
import time
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from evrm.core.errors import EvrmError, GoneError
from evrm_bench.contender import Contender
from evrm_bench.engine import Engine
from evrm_bench.images import find_program
from evrm_bench.manager import managing, process_cpu_s
from evrm_bench.outside import outside
from evrm_bench.results import Measures
from evrm_bench.scenario import StackScenario
from evrm_bench.stack import cpus, host
from evrm_bench.stack.ballast import Ballast
from evrm_bench.stack.client import FLAT_OUT
from evrm_bench.stack.reset import reset
from evrm_bench.stack.services import Running, program_of, running
from evrm_bench.stack.trial import StackTrial
from evrm_bench.stage import Interruption, Options

_DATA = Path("/var/cache/evrm-bench")
_OWNERS_FILES = ("memory.low", "memory.high", "memory.max", "memory.swap.max", "cpu.max")
_REWARM_S = 2.0  # after a reset, which also evicts the programs' code


class StackStage:
    """The engine and the host are untouched until `open`."""

    def __init__(
        self, scenario: StackScenario, prefix: str, options: Options, stop: Interruption
    ) -> None:
        if not options.whole_host:
            raise EvrmError(
                "a stack empties the host's swap between runs; on a host that does nothing else,"
                " give --whole-host"
            )
        host.check()
        find_program("cc", "gcc")
        for service in scenario.services:
            program_of(service)
        self._scenario, self._prefix = scenario.scaled(options.scale), prefix
        self._model, self._stop = options.model, stop
        self._engine, self._undo = Engine(prefix), contextlib.ExitStack()
        self._stack: list[Running] = []

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        with _alone(), self._engine.open(240), self._undo:
            yield

    def run(self, contender: Contender, round: int, logs: Path) -> Measures:
        if not self._stack:
            self._occupy()
        kills_before = host.oom_kills()
        try:
            measures = self._run(contender, round, logs)
        except (GoneError, OSError) as error:  # it may be the contender's doing, so it counts
            ended = [each.service.name for each in self._stack if not each.cgroup.exists()]
            if not (ended or isinstance(error, GoneError)):
                raise
            measures = Measures(problem=f"{ended[0]} ended" if ended else str(error))
            self._undo.close()  # the next run gets fresh containers
        return measures.model_copy(update={"oom_kills": host.oom_kills() - kills_before})

    def _occupy(self) -> None:
        self._stack += self._undo.enter_context(
            running(self._scenario, self._engine, _DATA, self._stop)
        )
        self._undo.callback(self._stack.clear)
        self._warm(
            [s for s in self._stack if s.service.role != "idle"], self._scenario.stack.warm_up
        )

    def _warm(self, stack: Sequence[Running], seconds: float) -> None:
        for each in stack:
            each.client.order(FLAT_OUT, seconds, 0)
        self._stop.wait(seconds)
        for each in stack:
            each.client.collect()

    def _run(self, contender: Contender, round: int, logs: Path) -> Measures:
        owners, began_s = self._settings(), time.monotonic()
        reset(self._stack)
        cpus.pin([pid for each in self._stack for pid in each.pids], cpus.SERVING)
        self._warm(self._stack, _REWARM_S)
        # With the same requests, PostgreSQL's buffers would still hold what the last run read.
        seed = zlib.crc32(f"{contender.label} {round}".encode())
        trial = StackTrial(self._stack, self._scenario.stack, seed, self._stop)
        trial.figures["reset_s"] = time.monotonic() - began_s
        logs.mkdir(parents=True, exist_ok=True)
        deciders = self._contend(contender, trial, logs)
        for file, text in self._settings().items():
            if text != owners[file]:
                raise GoneError(f"{file} was left at {text}, not {owners[file]}")
        return Measures(
            figures=trial.figures,
            failed_requests=trial.failed_requests,
            deciders=deciders,
            stack=trial.tracker.track,
        )

    def _contend(self, contender: Contender, trial: StackTrial, logs: Path) -> list[str]:
        """Returns the policies that decided."""
        if contender.managed:
            confined = (self._scenario, contender, self._engine, self._prefix)
            with managing(*confined, self._model, logs / "evrm.log", self._stop) as manager:
                _play_beside(trial, [manager.pid])
                return sorted({each["policy"] for each in manager.status().values()})
        if contender.command:
            cgroups = {each.service.name: each.cgroup for each in self._stack}
            with outside(contender.command, cgroups, logs) as processes:
                _play_beside(trial, [process.pid for process in processes])
        elif contender.smaller_by:
            _play_squeezed(trial, contender.smaller_by)
        else:
            _play_beside(trial, [])
        return []

    def _settings(self) -> dict[str, str]:
        return {
            f"{name} of {each.service.name}": (each.cgroup / name).read_text().strip()
            for each in self._stack
            for name in _OWNERS_FILES
        }


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    """Two stacks would share their data, and empty each other's swap."""
    _DATA.mkdir(exist_ok=True)
    with (_DATA / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise EvrmError("another stack is running on this host; wait for it to end") from None
        yield


def _play_beside(trial: StackTrial, pids: Sequence[int]) -> None:
    began_s, before_s = time.monotonic(), sum(map(process_cpu_s, pids))
    with cpus.managing_from(pids):
        trial.play()
    used_s = sum(map(process_cpu_s, pids)) - before_s
    trial.figures["daemon_cores"] = used_s / (time.monotonic() - began_s)


def _play_squeezed(trial: StackTrial, smaller_by: float) -> None:
    """The host shrinks over the first half of `act`, so that the kernel has seen what is used."""
    ballast, whole_bytes = Ballast(), trial.tracker.sample()

    def steer(part: float, occupied_bytes: float) -> None:
        ballast.leave(whole_bytes * (1 - smaller_by * min(2 * part, 1)), occupied_bytes)

    with cpus.managing_from([]), ballast.held():
        trial.play(steer)
