"""The services that can have a target: how each starts, and what loads it."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from evrm.core.errors import EvrmError
from evrm_bench import web
from evrm_bench.engine import Engine, Started
from evrm_bench.images import helped
from evrm_bench.stack import data
from evrm_bench.targets.load import SCALE, Load, Pgbench, WebLoad

_FILE_BYTES = 48 * 1024


class Nginx:
    tool = "open-loop client against nginx with gzip"
    port = web.PORT

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, web.served_file(folder, _FILE_BYTES)
        self._script = web.server_script(folder, workers=len(os.sched_getaffinity(0)))

    def start(self, engine: Engine, life_s: float, **host_config: object) -> Started:
        command = ["/bin/sh", "-c", f"{self._script} & exec sleep {life_s:.0f}"]
        return engine.start("service", command, [self._folder], None, None, **host_config)

    def load(self, address: str, rates: Sequence[float], seed: int, folder: Path) -> Load:
        return WebLoad(address, self._path, rates, seed, folder)


class Postgres:
    """With its default settings, so that every commit waits for the disk."""

    tool = f"pgbench (TPC-B, scale {SCALE}, rate-limited) against PostgreSQL"
    port = 5432

    def __init__(self, folder: Path) -> None:
        if not (programs := data.postgres_programs()):
            raise EvrmError("initdb was not found; on Debian, install postgresql")
        self._folder, self._programs = folder, programs

    def start(self, engine: Engine, life_s: float, **host_config: object) -> Started:
        """Each run gets the same fresh database."""
        cluster = self._folder / "cluster"
        shutil.rmtree(cluster, ignore_errors=True)
        with helped():
            made = data.data_set(self._folder, "db", "postgres", SCALE * data.ROWS_PER_SCALE)
            subprocess.run(["cp", "-a", made / "cluster", cluster], check=True, capture_output=True)
        os.sync()
        # The network is the benchmark's own, and has no route out.
        (cluster / "pg_hba.conf").write_text("host all all all trust\n")
        script = f"{self._programs}/postgres -D /cluster -h 0.0.0.0 -k '' & exec sleep {life_s:.0f}"
        user, binds = f"{data.NOBODY}:{data.NOBODY}", [f"{cluster}:/cluster"]
        return engine.start(
            "service", ["/bin/sh", "-c", script], [], None, user, binds=binds, **host_config
        )

    def load(self, address: str, rates: Sequence[float], seed: int, folder: Path) -> Load:
        return Pgbench(self._programs / "pgbench", address, rates, seed, folder)
