"""Record one-second traces of real programs in containers with no limits.

Run as root from the repository: python -m benchmarks.record_programs [SECONDS] > programs.csv
The programs are real; the scripts that drive them are ours.
"""

import sys
import tempfile
import time
from pathlib import Path

from tests.lab.base import Namespace
from tests.lab.docker import DockerLab

NGINX = """
echo 'daemon off; pid /tmp/pid; error_log /tmp/log; events {} http { access_log off; gzip on;
gzip_types *; client_body_temp_path /tmp/t; proxy_temp_path /tmp/t; fastcgi_temp_path /tmp/t;
uwsgi_temp_path /tmp/t; scgi_temp_path /tmp/t; server { listen 80; root /usr/lib; } }' >/tmp/conf
exec /usr/sbin/nginx -e /tmp/log -c /tmp/conf
"""
CLIENT = """
import glob, http.client, random, sys, time
files, rate = glob.glob("/usr/lib/python3*/*.py"), 20
time.sleep(8)
while True:
    rate = random.choice([5, 10, 20, 60]) if random.random() < 0.1 / rate else rate
    time.sleep(random.expovariate(rate))
    link = http.client.HTTPConnection(sys.argv[1])
    link.request("GET", random.choice(files)[8:], headers={"Accept-Encoding": "gzip"})
    link.getresponse().read()
"""
SQLITE = """
import itertools, os, sqlite3, time
db = sqlite3.connect(":memory:")
db.execute("create table t(k, v)")
for second in itertools.count():
    rows = [(os.urandom(2), os.urandom(99)) for _ in range(1500)]
    db.executemany("insert into t values (?, ?)", rows)
    if second % 15 == 0:
        db.execute("select k, count(*) from t group by k").fetchall()
    time.sleep(1)
"""
COMPILE = """
import glob, os, random, time
while True:
    files = random.sample(list(filter(os.path.isfile, glob.glob("/usr/lib/python3*/*.py"))), 100)
    code = [compile(open(file, "rb").read(), file, "exec") for file in files]
    time.sleep(random.expovariate(1 / 10))
"""


def python(program, *arguments):
    return ["/usr/bin/python3", "-I", "-c", program, *arguments]


def counters(lab, container):
    path = Path(f"/proc/{container.attrs['State']['Pid']}/net/dev")
    assert path.exists(), f"{container.name} ended: {container.logs()[-600:].decode()}"
    table = path.read_text()
    device = table.partition("eth0:")[2].split()
    return time.monotonic(), lab.cpu_seconds(container), int(device[0]), int(device[8])


def record(lab, seconds):
    nginx = lab.run("nginx", NGINX, host_programs=True)
    commands = {
        "http-client": python(CLIENT, lab.address(nginx)),
        "sqlite": python(SQLITE),
        "compiler": python(COMPILE),
        "backup": "while sleep 12; do tar cz /usr/lib/python3*/*.py >/tmp/b; done",
    }
    containers = [nginx, *(lab.run(*each, host_programs=True) for each in commands.items())]
    last, began_s = [counters(lab, each) for each in containers], time.monotonic()
    for second in range(1, seconds + 1):
        time.sleep(max(began_s + second - time.monotonic(), 0))
        for slot, container in enumerate(containers):
            now = counters(lab, container)
            took_s, *grown = (new - old for new, old in zip(now, last[slot], strict=True))
            cores, received, sent = (amount / took_s for amount in grown)
            last[slot], used_bytes = now, lab.memory_used_bytes(container)
            yield f"{second},{container.name},{cores:.4f},{used_bytes},{received:.0f},{sent:.0f}\n"


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        Namespace() as space,
        DockerLab(space, folder) as lab,
    ):
        rows = list(record(lab, int(sys.argv[1]) if sys.argv[1:] else 180))
    print("time,instance,cpu,memory,net_in,net_out\n", *rows, sep="", end="")
