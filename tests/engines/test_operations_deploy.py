"""What is in deploy/, and EVRM installed away from its checkout."""

import contextlib
import json
import re
import shutil
import sys
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlencode

import pytest

from tests.engines.harness import start, until
from tests.lab import daemon as daemon_lab
from tests.lab.base import require_programs, run, stop
from tests.lab.daemon import Daemon
from tests.lab.workloads import OPT_IN

pytestmark = pytest.mark.engine

CHECKOUT = Path(__file__).resolve().parents[2]
DEPLOY = CHECKOUT / "deploy"
UNIT = (DEPLOY / "systemd/evrm.service").read_text()
SOURCES = (
    "evrm",
    "agents",
    "envs",
    "bench",
    "configs",
    "pyproject.toml",
    "README.md",
    ".gitignore",
)


def test_prometheus_scrapes_the_daemon_and_answers_the_dashboard(namespace, tmp_path):
    require_programs("prometheus")
    config = (DEPLOY / "prometheus/prometheus.yml").read_text().replace("15s", "200ms")
    (tmp_path / "prometheus.yml").write_text(config)
    shutil.copy(DEPLOY / "prometheus/alerts.yml", tmp_path)

    def ask(route, **arguments):
        with namespace.entered(), contextlib.closing(HTTPConnection("127.0.0.1", 9090, 20)) as http:
            try:
                http.request("GET", f"/api/v1/{route}?{urlencode(arguments)}")
            except ConnectionRefusedError:
                return None
            reply = http.getresponse()
            assert reply.status in (200, 503), reply.read()
            return json.load(reply)["data"] if reply.status == 200 else None

    def values(query):
        for variable, value in (("$host", ".*"), ("$name", ".*"), ("$__rate_interval", "10s")):
            query = query.replace(variable, value)
        found = ask("query", query=query) or {"result": []}
        return [float(row["value"][1]) for row in found["result"] if row["value"][1] != "NaN"]

    argv = ["prometheus", "--config.file=prometheus.yml", "--web.listen-address=127.0.0.1:9090"]
    prometheus = namespace.popen(argv, cwd=tmp_path)
    arguments = ("--backend", "sim", "--manage", "*", "--listen", "9477")
    try:
        with Daemon(tmp_path, *arguments, prefix=namespace.prefix) as daemon:
            sockets = namespace.run(["ss", "-Hltn", "sport = :9477"]).stdout
            assert sockets.split()[3] == "127.0.0.1:9477"
            count = len(daemon.status()["instances"])
            until(lambda: values("evrm_instances") == [count], "a scrape", 60)
            dashboard = json.loads((DEPLOY / "grafana/dashboard.json").read_text())
            queries = [t["expr"] for panel in dashboard["panels"] for t in panel["targets"]]
            for variable in dashboard["templating"]["list"][1:]:
                queries.append(re.fullmatch(r"label_values\((.*), \w+\)", variable["query"])[1])
            assert len(queries) > 30
            for query in queries:
                until(lambda query=query: values(query), f"an answer to {query}")
            rules = ask("rules")["groups"][0]["rules"]
            assert len(rules) == (tmp_path / "alerts.yml").read_text().count("alert:")
            for rule in rules:
                values(rule["query"])
                assert all(values(name) for name in re.findall(r"evrm_\w+", rule["query"]))
        (down,) = (rule["query"] for rule in rules if rule["name"] == "EvrmDown")
        until(lambda: values(down), "Prometheus to miss the daemon")
    finally:
        stop(prometheus)


def test_systemd_accepts_the_unit_and_finds_it_hardened(tmp_path):
    require_programs("systemd-analyze")
    unit = tmp_path / "evrm.service"
    unit.write_text(UNIT.replace("/opt/evrm/bin/evrm", f"{sys.executable} -m evrm"))
    assert "evrm.service" not in run(["systemd-analyze", "verify", unit]).stderr
    run(["systemd-analyze", "security", "--offline=true", "--threshold=35", unit])


@pytest.fixture(scope="module")
def installation(tmp_path_factory):
    """A copy of the sources as a git repository, and an empty virtual environment."""
    require_programs("git", "setpriv")
    folder = tmp_path_factory.mktemp("installation")
    (source := folder / "source").mkdir()
    run(["cp", "-r", *SOURCES, *CHECKOUT.glob("LICENSE*"), source], cwd=CHECKOUT)
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Sources"]):
        run([*git, *step])
    run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"])
    return source, folder / "venv/bin"


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_installed_it_manages_a_container(kind, installation, docker_lab, tmp_path, monkeypatch):
    (source, programs), lab = installation, docker_lab
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    target = f"git+{source.as_uri()}"
    if kind == "wheel":
        run([sys.executable, "-m", "pip", "wheel", "--no-deps", source], timeout=200)
        (target,) = tmp_path.glob("*.whl")
    pip = [sys.executable, "-m", "pip", "--python", programs / "python"]
    if (programs / "evrm").exists():
        run([*pip, "uninstall", "-y", "evrm"])
    run([*pip, "install", "--no-compile", target], timeout=250)
    probe = "import importlib.util as u; print(u.find_spec('torch'), u.find_spec('evrm').origin)"
    assert run([programs / "python", "-c", probe]).stdout.startswith(f"None {programs.parent}")

    # With no more privileges than the unit grants.
    granted = re.search(r"CapabilityBoundingSet=(.*)", UNIT)[1].lower().replace("cap_", "+").split()
    confined = ["setpriv", "--no-new-privs", f"--bounding-set=-all,{','.join(granted)}"]
    monkeypatch.setattr(daemon_lab, "EVRM", [*confined, str(programs / "evrm")])
    hog = lab.run("hog", "while :; do :; done", labels=OPT_IN, nano_cpus=10**8, user="nobody")
    before, example = lab.limits(hog), run([programs / "evrm", "config", "example"]).stdout
    with start(lab, tmp_path, "--pool", "cpu=0.5,net=100Mbit", config=example) as daemon:
        until(lambda: lab.limits(hog).cores >= 0.4, "the hog's quota to grow")
        assert daemon.instance("hog")["policy"] == "ddpg"
        until(lambda: "htb" in lab.namespace.run(["tc", "qdisc"]).stdout, "shaping")
        assert daemon.status()["warnings"] == [] and daemon.instance("hog")["net_in"]["managed"]
        assert daemon.stop() == 0
    assert lab.limits(hog) == before
