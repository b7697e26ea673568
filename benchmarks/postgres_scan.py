"""PostgreSQL's cache under a limit of 1 GiB. `python -m benchmarks.postgres_scan`, as root.

It loads pgbench's scale 50, copies the big table and scans both four times, with and without
EVRM in turn. Then the daemon is stopped. It needs Debian's postgresql.
"""

import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.no_worse import daemon_if
from benchmarks.reaction import Figures, main
from evrm.core.resources import MIB
from tests.lab.base import require
from tests.lab.docker import DockerLab
from tests.lab.workloads import OPT_IN

LOAD = (
    "initdb -U postgres --no-sync /data && pg_ctl -w -l /tmp/log -o '-k /tmp' start"
    " && pgbench -q -i -s 50 && psql -c 'create table copy as select * from pgbench_accounts'"
)
SCAN = "psql -c 'select sum(abalance) from pgbench_accounts' -c 'select sum(abalance) from copy'"


def scan(lab: DockerLab, directory: Path) -> dict[str, Callable[[], Figures]]:
    programs = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)
    require(programs, "it needs Debian's postgresql")
    environment = {"PATH": f"{programs}:/bin", "PGDATA": "/data"}
    environment |= {"PGHOST": "/tmp", "PGUSER": "postgres"}

    def measure(managed: bool) -> Figures:
        command = "mkdir /data; chown nobody /data; sleep 3600"
        options = {"labels": OPT_IN, "mem_limit": "1g", "environment": environment}
        database = lab.run("postgres", command, host_programs=True, **options)

        def took_s(script: str) -> float:
            began_s = time.monotonic()
            status, output = database.exec_run(["sh", "-c", script], user="nobody")
            assert status == 0, output
            return time.monotonic() - began_s

        with daemon_if(managed, lab, directory) as daemon:
            figures = {"load, s": took_s(LOAD), "scans, s": sum(took_s(SCAN) for _ in range(4))}
            figures["limit, MiB"] = lab.limits(database).memory_bytes / MIB
            if daemon:
                figures["exit status"] = daemon.stop()
        updates = lab.client.events(
            since=0,
            until=int(time.time()) + 1,
            filters={"container": database.id, "event": "update"},
        )
        figures["updates, with the restore"] = len(list(updates))
        figures["limit afterwards, MiB"] = lab.limits(database).memory_bytes / MIB
        figures["OOM kills"] = lab.oom_kills(database)
        database.remove(force=True)
        return figures

    return {"no evrm": lambda: measure(False), "evrm": lambda: measure(True)}


if __name__ == "__main__":
    main(scan, about=__doc__)
