"""Real servers in the lab's containers, and requests to them."""

import asyncio
import contextlib
import random
import struct
import time
from pathlib import Path

import docker

from tests.lab.base import run, wait_for
from tests.lab.workloads import OPT_IN

DEADLINE_S = 1.0
_GET = b"GET /page HTTP/1.1\r\nHost: lab\r\nAccept-Encoding: gzip\r\nConnection: close\r\n\r\n"
_QUERY = b"select sum(abalance) from pgbench_accounts where aid between %d and %d"
_NGINX = """\
daemon off; user root root; pid /tmp/pid; worker_processes 2; events {}
http {
    access_log off; gzip on; gzip_comp_level 6; gzip_types *;
    client_body_temp_path /tmp; proxy_temp_path /tmp; fastcgi_temp_path /tmp;
    uwsgi_temp_path /tmp; scgi_temp_path /tmp;
    server { listen 80; root /lab; }
}
"""
_PYTHON = """\
import http.server, json
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        rows = json.loads(json.dumps([{"id": n, "name": str(n)} for n in range(5000)]))
        self.send_response(200); self.end_headers(); self.wfile.write(b"%d" % len(rows))
    def log_message(self, *_): pass
http.server.HTTPServer.request_queue_size = 1000
http.server.HTTPServer(("", 80), Handler).serve_forever()
"""
_POSTGRES = (
    "initdb -U postgres --no-sync -A trust /data/db >/dev/null"
    " && echo 'host all all all trust' >>/data/db/pg_hba.conf"
    " && pg_ctl -w -l /tmp/log -o '-k /tmp' start && pgbench -q -i -s {scale}"
    " && pg_ctl -w stop && exec postgres -k /tmp -h '*'"
)


def prepare(folder):
    """The files that the servers need."""
    folder.mkdir(exist_ok=True)
    folder.chmod(0o755)
    words = random.Random(0)
    (folder / "page").write_text(" ".join(f"{words.randrange(5000):x}" for _ in range(30_000)))
    (folder / "nginx.conf").write_text(_NGINX)
    run(["javac", "-d", folder, Path(__file__).parent / "programs/Catalogue.java"])
    return folder


class Service:
    def __init__(self, lab, files, name, program, scale=2, **options):
        self.program, self._rows, self._random = program, scale * 100_000, random.Random(0)
        self.port = 5432 if program == "postgres" else 80
        java = next(Path("/etc").glob("java-*"))
        mounts = [(files, "/lab"), (java, java)]
        options["mounts"] = [
            docker.types.Mount(str(to), str(at), "bind", read_only=True) for at, to in mounts
        ]
        if program == "postgres":
            programs = max(Path("/usr/lib/postgresql").glob("*/bin"))
            environment = {"PATH": f"{programs}:/bin", "PGDATA": "/data/db", "PGHOST": "/tmp"}
            options["environment"] = environment | {"PGUSER": "postgres"}
        command = {
            "nginx": ["/usr/sbin/nginx", "-e", "stderr", "-c", "/lab/nginx.conf"],
            "java": ["/usr/bin/java", "-cp", "/lab", "Catalogue"],
            "python": ["/usr/bin/python3", "-SI", "-c", _PYTHON],
            "postgres": "mkdir /data; chown nobody /data; su -p nobody -s /bin/sh"
            f' -c "{_POSTGRES.format(scale=scale)}"',
        }[program]
        self.began_s = time.monotonic()
        self.container = lab.run(name, command, labels=OPT_IN, host_programs=True, **options)
        self._address = lab.address(self.container)

    def wait(self):
        """In the lab's namespace. Gives the seconds from its start to its first answer."""
        wait_for(
            lambda: asyncio.run(self.ask(5)), 120, lambda: self.container.logs().decode(), 0.02
        )
        return time.monotonic() - self.began_s

    async def ask(self, deadline_s=DEADLINE_S):
        """Whether the right answer came in time."""
        request, sign = _GET, b" 200 "
        if self.program == "postgres":
            first = self._random.randrange(self._rows - 20_000)
            login, query = b"\0\3\0\0user\0postgres\0\0", _QUERY % (first, first + 20_000) + b"\0"
            request, sign = (
                _framed(login) + b"Q" + _framed(query) + b"X" + _framed(b""),
                b"SELECT 1",
            )
        with contextlib.suppress(OSError):  # which a time-out is too
            async with asyncio.timeout(deadline_s):
                reader, writer = await asyncio.open_connection(self._address, self.port)
                with contextlib.closing(writer):
                    writer.write(request)
                    return sign in await reader.read()
        return False

    async def play(self, rates, seed):
        """Random arrivals at each second's rate. Gives the part that was answered in time."""
        arrivals, began_s, asked = random.Random(seed), time.monotonic(), []
        at_s = 0.0
        while (at_s := at_s + arrivals.expovariate(rates[int(at_s)])) < len(rates):
            await asyncio.sleep(began_s + at_s - time.monotonic())
            asked.append(asyncio.create_task(self.ask()))
        return sum(await asyncio.gather(*asked)) / len(asked)

    async def flat_out(self, seconds, clients=2):
        """Answers a second."""

        async def client():
            count = 0
            while time.monotonic() < end_s:
                count += await self.ask(5)
            return count

        end_s = time.monotonic() + seconds
        return sum(await asyncio.gather(*(client() for _ in range(clients)))) / seconds


def _framed(body):
    return struct.pack("!i", len(body) + 4) + body
