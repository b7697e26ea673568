"""The stack's services, each in a container under its owner's limit, with default settings."""

import contextlib
import socket
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from evrm.core.errors import EvrmError
from evrm_bench.engine import Engine
from evrm_bench.images import find_program, helped
from evrm_bench.scenario import Service, StackScenario
from evrm_bench.stack import data
from evrm_bench.stack.client import Client
from evrm_bench.stage import Interruption

_START_S = 600
_PROGRAMS = {
    "redis": ("redis-server", "redis-server"),
    "java": ("java", "default-jdk-headless"),
    "nginx": ("nginx", "nginx"),
}
_NGINX = """daemon off; pid /tmp/pid; events {{}}
http {{
    access_log off; sendfile on; tcp_nopush on; keepalive_requests 1000000;
    client_body_temp_path /tmp; proxy_temp_path /tmp; fastcgi_temp_path /tmp;
    uwsgi_temp_path /tmp; scgi_temp_path /tmp;
    server {{ listen 127.0.0.1:{port}; root {folder}/files; }}
}}"""
# The folder that a service goes on reading. The others read their data once, as they start.
_READ_FROM = {"postgres": "cluster/base", "nginx": "files"}


@dataclass(frozen=True)
class Running:
    service: Service
    cgroup: Path
    folder: Path  # its data set
    client: Client

    @property
    def pids(self) -> list[int]:
        return [self.client.pid, *map(int, (self.cgroup / "cgroup.procs").read_text().split())]

    @property
    def cached(self) -> Path | None:
        name = _READ_FROM.get(self.service.program)
        return self.folder / name if name else None


def program_of(service: Service) -> Path:
    if service.program == "python":
        return Path(sys.executable).resolve()
    if service.program != "postgres":
        return find_program(*_PROGRAMS[service.program])
    if not (folder := data.postgres_programs()):
        raise EvrmError("initdb was not found; on Debian, install postgresql")
    return folder / "postgres"


@contextlib.contextmanager
def running(
    scenario: StackScenario, engine: Engine, top: Path, stop: Interruption
) -> Iterator[list[Running]]:
    """Yields once every service answers. `top` holds the data sets."""
    with helped(), contextlib.ExitStack() as undo:
        generator = data.load_generator(top)
        undo.callback(engine.remove, [service.name for service in scenario.services])
        stack, started = [], []
        for service in scenario.services:
            stop.wait(0)
            folder = data.data_set(top, service.name, service.program, service.records)
            port = _free_port()
            container_id, cgroup = _start(service, engine, folder, port)
            client = Client(generator, service, port, scenario.stack.skew)
            undo.callback(client.close)
            stack.append(Running(service, cgroup, folder, client))
            started.append((container_id, port))
        for each, (container_id, port) in zip(stack, started, strict=True):
            if not _answers(each, stop):
                said = engine.last_words(container_id) or "no message"
                raise EvrmError(f"{each.service.name} does not answer: {said}")
            if each.service.program == "postgres":
                _fill_buffers(each.service, port)
        yield stack


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def _start(service: Service, engine: Engine, folder: Path, port: int) -> tuple[str, Path]:
    started = engine.start(
        service.name,
        [str(word) for word in _command(service, folder, port)],
        [Path(sys.base_prefix).resolve(), *Path("/etc").glob("java-*")],
        user=f"{data.NOBODY}:{data.NOBODY}",
        binds=[f"{folder}:{folder}"],
        network_mode="host",
        mem_limit=int(service.limit),  # Docker then allows as much swap again
    )
    cgroup = started.cgroup.scope.folder("memory")
    assert cgroup
    return started.id, cgroup


def _command(service: Service, folder: Path, port: int) -> list[object]:
    program = program_of(service)
    match service.program:
        case "postgres":
            return [program, "-D", folder / "cluster", "-h", "127.0.0.1", "-p", port, "-k", ""]
        case "redis":
            return [program, "--bind", "127.0.0.1", "--port", port, "--dir", folder, "--save", ""]
        case "java":
            heap = "-XX:MaxRAMPercentage=75"
            return [program, heap, "-cp", folder, "Orders", folder / "orders.tsv", port]
        case "nginx":
            script = 'echo "$1" > /tmp/nginx.conf && exec "$0" -e stderr -c /tmp/nginx.conf'
            return ["/bin/sh", "-c", script, program, _NGINX.format(port=port, folder=folder)]
        case "python":
            return [program, "-I", folder / "orders.py", folder / "orders.json", port]


def _answers(each: Running, stop: Interruption) -> bool:
    def settled() -> bool:
        return not each.cgroup.exists() or len(each.client.flat_out(0.01, 0).ends_s) > 0

    return stop.wait(_START_S, settled) and each.cgroup.exists()


def _fill_buffers(service: Service, port: int) -> None:
    """Left to the load, shared buffers would grow from run to run."""
    query = "SELECT pg_prewarm('pgbench_accounts'), pg_prewarm('pgbench_accounts_pkey')"
    psql = [str(program_of(service).with_name("psql")), "-XUpostgres", "-h127.0.0.1", f"-p{port}"]
    subprocess.run([*psql, "-c", query], check=True, capture_output=True)
