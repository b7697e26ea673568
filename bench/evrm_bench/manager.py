"""`evrm run` as a process of its own, confined to the benchmark's tenants."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from evrm.client import push_latency
from evrm.core.errors import EvrmError
from evrm.daemon.control import NotRunningError, ask
from evrm_bench.contender import Contender
from evrm_bench.engine import Engine
from evrm_bench.stage import Interruption, Stage

_START_S = 90


class Managed(Protocol):
    """What the daemon is told of a scenario."""

    @property
    def pool_sizes(self) -> dict[str, float]: ...

    @property
    def opted_in(self) -> dict[str, dict[str, Any]]: ...

    @property
    def longest_s(self) -> float: ...


def config_text(scenario: Managed, contender: Contender, prefix: str) -> str:
    # Tenants stand for instances that have long been running, so they get no start-up head-room.
    settings = {"refinement.startup": "0s", **contender.settings}
    settings |= {f"pool.{key}": size for key, size in scenario.pool_sizes.items()}
    # The first table shuts out every other instance, even one labelled evrm.enable=true.
    tables: list[dict[str, Any]] = [{"match": "*", "enable": False}]
    for name, own in scenario.opted_in.items():
        table = {"match": f"{prefix}-{name}", "enable": True} | own
        if contender.service_class:
            table["class"] = contender.service_class
        tables.append(table)
    return "\n[[instances]]\n".join(
        "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items())
        for table in (settings, *tables)
    )


class Manager:
    def __init__(self, process: subprocess.Popen[bytes], state: Path, log: Path, prefix: str):
        self._process, self._state, self._log, self._prefix = process, state, log, prefix

    def status(self) -> dict[str, Any]:
        """The daemon's view of each tenant, by the tenant's name."""
        if self._process.poll() is not None:
            last = (self._log.read_text(errors="replace").splitlines() or ["no message"])[-1]
            raise EvrmError(f"evrm run ended ({last.removeprefix('evrm: ')}); see {self._log}")
        try:
            instances = ask(self._state, "status").get("instances", [])
        except NotRunningError:
            return {}
        return {each["name"].removeprefix(f"{self._prefix}-"): each for each in instances}

    def push_latency(self, tenant: str, latencies_s: Sequence[float]) -> None:
        push_latency(f"{self._prefix}-{tenant}", latencies_s, state_dir=self._state)

    @property
    def pid(self) -> int:
        return self._process.pid

    def cpu_s(self) -> float:
        return process_cpu_s(self.pid)


def process_cpu_s(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    user_ticks, system_ticks = map(int, fields[11:13])
    return (user_ticks + system_ticks) / os.sysconf("SC_CLK_TCK")


@contextlib.contextmanager
def managing(
    scenario: Managed,
    contender: Contender,
    stage: Stage | Engine,
    prefix: str,
    model: Path | None,
    log: Path,
    stop: Interruption,
) -> Iterator[Manager]:
    """Yields once the daemon manages all that the pool holds, for every tenant."""
    with tempfile.TemporaryDirectory(prefix="evrm-bench-") as folder, log.open("wb") as output:
        config, state = Path(folder, "evrm.toml"), Path(folder, "state")
        config.write_text(config_text(scenario, contender, prefix))
        evrm = [sys.executable, "-m", "evrm"]
        where = [f"--config={config}", f"--state-dir={state}", f"--backend={stage.backend}"]
        argv = [*evrm, "run", *where, f"--manage={prefix}-*"]
        argv += [f"--policy={contender.policy}", *([f"--model={model}"] if model else [])]
        # It ends by itself if we are killed.
        argv.append(f"--duration={_START_S + scenario.longest_s:.0f}s")
        # A service manager's variables are about us, not about this child.
        env = {k: v for k, v in os.environ.items() if not k.startswith(("NOTIFY_", "WATCHDOG_"))}
        detached: dict[str, Any] = {
            "stdout": output,
            "stderr": output,
            "env": env,
            "start_new_session": True,
        }
        process = subprocess.Popen(argv, **detached)
        try:
            manager = Manager(process, state, log, prefix)
            pooled = ["net_out" if key == "net" else key for key in scenario.pool_sizes]
            pooled = [key for key in pooled if key != "disk"]  # its name holds the device's

            def ready() -> bool:
                try:
                    seen = manager.status()
                except EvrmError:
                    if process.poll() is not None:
                        raise
                    return False  # before its first tick
                rows = [each[resource] for each in seen.values() for resource in pooled or ["cpu"]]
                known = all(row["managed"] and row["usage"] is not None for row in rows)
                return known and len(seen) == len(scenario.opted_in)

            if not stop.wait(_START_S, ready):
                raise EvrmError(f"evrm run does not manage every tenant; see {log}")
            yield manager
        finally:
            process.terminate()
            try:
                process.wait(60)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
            # A killed daemon leaves its shaping devices, and the journal goes with this folder.
            if process.returncode < 0:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    subprocess.run([*evrm, "restore", *where], timeout=60, **detached)
