"""The harness without an engine: scenarios, confinement, statistics, results and job verdicts."""

import json
import zipfile

import pytest

from evrm.backend import Instance
from evrm.bench import java, web
from evrm.bench.manager import config_text
from evrm.bench.report import write_report
from evrm.bench.results import Run, Setting, Track, load_runs, save_run
from evrm.bench.scenario import Java, load_scenario, parse_contender, shipped
from evrm.bench.session import interleaved
from evrm.bench.stage import Options
from evrm.bench.summary import at_same_p99, spread, summarise
from evrm.config.instance import terms_for
from evrm.config.load import load_config
from evrm.errors import EvrmError
from evrm.resources import LATENCY

SCENARIO = """
policies = ["static"]
pool = { cpu = 1, memory = "1GiB" }
[[tenants]]
name = "a"
jobs = [{ java = { program = "h2" } }]
"""


def make_run(policy, round=1, problem=None, model=None, metric="seconds", scale=1, **figures):
    setting = Setting(
        scenario="<s>", about="", metric=metric, workload="w", scale=scale, tools=["t"], host="h"
    )
    return Run(
        setting=setting,
        policy=policy,
        model=model,
        round=round,
        started_unix_s=round,
        wall_s=1,
        problem=problem,
        figures=figures,
        time_s=[1, 2],
        tracks={"a": {"cpu": Track(use=[0.5, None], share=[1, 1], ceiling=[None, None])}},
    )


@pytest.mark.parametrize("name", sorted(set(shipped()) - {"short"}))
def test_shipped_scenarios_compare_with_every_baseline(name):
    _, scenario = load_scenario(name)
    policies = {parse_contender(t, scenario).policy.partition(":")[0] for t in scenario.policies}
    assert policies > {"static", "unlimited", "threshold", "constant", "ddpg"}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("jobs", "job", "did you mean jobs"),
        ('"a"', '"*"', r"tenants\[1\].name"),
        ('"a"', '"a"\nafter = "a"', "listed above"),
        ('"a"', '"a"\nguest_size = "1GiB"', "all tenants"),
        ('"1GiB"', "1", "unit missing"),
        ("cpu = 1, ", "", "need cpu"),
        ("{ java", "{ spin = { loops = 1 }, java", "exactly one"),
        ('java = { program = "h2" }', "spin = { loops = 1 }", "nothing is measured"),
        ('java = { program = "h2" }', "requests = { duration = 5 }", "rate or trace"),
        ('"h2"', '"h2; reboot"', "program"),
        ("policies", 'metric = "p99_s"\npolicies', "needs a requests job"),
        ("policies", "version = 2\npolicies", "version"),
    ],
)
def test_a_bad_scenario_is_named(tmp_path, old, new, message):
    (path := tmp_path / "s.toml").write_text(SCENARIO.replace(old, new))
    with pytest.raises(EvrmError, match=message):
        load_scenario(str(path))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no policy"),
        ("captain:goal=1", "no parameter"),
        ("static guard.enable=false", "without EVRM"),
        ("threshold manage=*", "not a setting"),
        ("threshold docker.url=x", "not a setting"),
        ("threshold guard.enabel=false", "did you mean enable"),
        ("threshold guard.interval=soon", "not a duration"),
    ],
)
def test_a_bad_policy_is_named(text, message):
    with pytest.raises(EvrmError, match=message):
        parse_contender(text, load_scenario("short")[1])


def test_the_daemon_is_confined_to_the_tenants(tmp_path):
    _, scenario = load_scenario("noisy-neighbour")
    contender = parse_contender("threshold guard.enable=false interval=500ms", scenario)
    (path := tmp_path / "evrm.toml").write_text(config_text(scenario, contender, "p"))
    config = load_config(path, {"manage": ["p-*"]})
    assert (config.guard.enable, config.interval, config.pool.cpu) == (False, 0.5, 2)

    def terms(name):
        return terms_for(Instance(id=name, name=name, labels={"evrm.enable": "true"}), config)

    assert terms("p-service").rank == LATENCY
    assert terms("database") is None
    assert terms("p-stranger") is None


def test_rounds_rotate():
    assert "".join(policy for _, policy in interleaved("abc", 3)) == "abcbcacab"


@pytest.mark.parametrize(("count", "low"), [(1, 1), (3, 1), (8, 1), (9, 2), (20, 6), (100, 40)])
def test_the_interval_has_the_textbook_ranks(count, low):
    expected = {"median": (count + 1) / 2, "low": low, "high": count + 1 - low}
    assert spread(range(count, 0, -1)) == expected


def test_ratios_pair_rounds_and_leave_failures_out(tmp_path):
    runs = [make_run("static", n, seconds=s) for n, s in ((1, 10), (2, 20), (3, 40))]
    runs += [make_run("ddpg", 1, seconds=4), make_run("ddpg", 2, "died")]
    runs += [make_run("ddpg", 3, seconds=24)]
    for run in runs:
        save_run(tmp_path, run)
    write_report(tmp_path, load_runs(tmp_path))
    _, ddpg = json.loads((tmp_path / "results.json").read_text())["scenarios"][0]["policies"]
    assert (ddpg["runs"], ddpg["good_runs"], ddpg["problems"]) == (3, 2, ["died"])
    assert ddpg["vs_static"] == {"median": 0.5, "low": 0.4, "high": 0.6}
    page = (tmp_path / "report.html").read_text()
    assert page.count("<figure>") == 2
    assert "&lt;s&gt;" in page
    assert "<s>" not in page


def test_reserved_cpu_is_compared_at_the_same_p99():
    def compared(p99_s):
        points = [("captain:a", 0.01, 0.8), ("captain:b", 0.04, 0.4), ("ddpg", p99_s, 0.45)]
        points += [("captain:worse", 0.02, 0.9), ("threshold", 0.001, 0.1)]
        runs = [make_run(n, metric="p99_s", p99_s=p, cpu_share=c) for n, p, c in points]
        return at_same_p99(summarise(runs)["scenarios"][0]["policies"], "captain")

    assert compared(0.02) == {"ddpg": pytest.approx(0.45 / 0.6)}
    assert compared(0.005) == compared(0.05) == {"ddpg": None}


@pytest.mark.parametrize("change", [{"scale": 0.5}, {"model": "b"}])
def test_unlike_runs_are_never_merged(tmp_path, change):
    save_run(tmp_path, make_run("ddpg", 1, model="a", seconds=1))
    save_run(tmp_path, make_run("ddpg", 2, seconds=1, **change))
    with pytest.raises(EvrmError, match=f"differ in {next(iter(change))}"):
        load_runs(tmp_path)


def test_arrivals_follow_the_trace(tmp_path):
    (tmp_path / "t.txt").write_bytes(b"9\r\n3\r\n0\r\n2\r\n")
    due_s = web.arrivals(web.read_rates("t.txt", tmp_path, 1, 3), seed=1)
    assert [int(at_s) for at_s in due_s] == [0, 0, 0, 2, 2]
    assert due_s == sorted(due_s)
    with pytest.raises(EvrmError, match="needs 5"):
        web.read_rates("t.txt", tmp_path, 2, 3)
    for text in ("3\n-1\n", "1 200\n2 300\n", "3\n\n4\n"):
        (tmp_path / "t.txt").write_text(text)
        with pytest.raises(EvrmError, match="one whole number"):
            web.read_rates("t.txt", tmp_path, 0, 2)


def test_dacapo_is_judged_by_its_output(tmp_path):
    zipfile.ZipFile(jar := tmp_path / "dacapo.jar", "w").close()
    options = Options(dacapo=jar, java="true")
    job = java.prepare(Java(program="lucene"), tmp_path / "job", 2, options)
    assert job.script.endswith(f"-jar {jar} -s default luindex")
    assert java.prepare(Java(program="h2"), tmp_path / "job", 2, options).script.endswith("-t 2 h2")
    passed = "===== DaCapo 9.12-MR1 luindex PASSED in 800 msec =====\n"
    assert job.judge(0, passed).problem is None
    assert job.judge(137, passed).problem
    assert job.judge(0, "").problem
    assert job.judge(0, "No configuration size, default, for benchmark luindex.").problem


def test_a_dacapo_benchmark_is_never_replaced_silently(tmp_path):
    with pytest.raises(EvrmError, match="--dacapo"):
        java.prepare(Java(program="pmd"), tmp_path, 2, Options(java="true"))
