"""Identities in several columns, logs of docker stats, and exports."""

import json

import numpy as np
import pytest

from evrm.core.errors import EvrmError
from evrm.core.resources import MIB
from evrm_envs.traces import TraceOptions, read_traces

HEADER = "CONTAINER ID   NAME   CPU %   MEM USAGE / LIMIT   MEM %   NET I/O   BLOCK I/O   PIDS\n"
START_S = 1_738_324_800


@pytest.fixture
def read(tmp_path):
    def read(text, name="use.log", **options):
        (tmp_path / name).write_text(text)
        return {t.name: t for t in read_traces(tmp_path / name, TraceOptions(**options))}

    return read


def cores(traces):
    return {name: pytest.approx(np.nanmean(trace.usage["cpu"])) for name, trace in traces.items()}


@pytest.mark.parametrize(
    ("titles", "rows", "expected"),
    [
        ("namespace,pod", ("live,db", "staging,db"), {"live/db": 2, "staging/db": 1}),
        ("POD,NAME", ("web,app", "db,app"), {"web/app": 2, "db/app": 1}),
        ("Container,Pod", ("app,web", "proxy,web"), {"web/app": 2, "web/proxy": 1}),
        ("name,hostname", ("web,a", "web,b"), {"a/web": 2, "b/web": 1}),
        ("host", ("a", "b"), {"a": 2, "b": 1}),
        ("namespace,pod", ("live,db", "live,web"), {"db": 2, "web": 1}),
    ],
)
def test_an_identity_in_several_columns_stays_apart(read, titles, rows, expected):
    lines = (f"{t + at / 1e4},{row},{2 - at}\n" for t in (0, 15, 30) for at, row in enumerate(rows))
    traces = read(f"time,{titles},cpu\n{''.join(lines)}")
    assert cores(traces) == expected
    assert {trace.step_s for trace in traces.values()} == {15}


def test_a_container_that_was_made_anew_is_one_instance(read):
    assert cores(read("time,name,container,cpu\n0,web,4f1c,1\n5,web,9a0e,3\n")) == {"web": 2}


def test_a_collectors_own_titles_are_read_and_the_rest_is_named(read):
    text = "Name,CPU_percentage,Mem_usage,Net_I,Net_O,Pids,Time_stamp\n"
    text += f"api,50.00%,100MiB,1kB,2kB,4,{START_S}\napi,70.00%,120MiB,3kB,6kB,4,{START_S + 2}\n"
    api = read(text)["api"]
    assert [values[1] for values in api.usage.values()] == pytest.approx(
        [0.7, 120 * MIB, 1000, 2000]
    )
    assert "ignored the columns 'Pids'" in api.notes


def printed(number, lead=""):
    return "".join(
        f"{lead}{id}   {name}   {cpu}   {100 + number}MiB / 7.6GiB   1.28%"
        f"   {number}kB / 0B   0B / 0B   4\n"
        for id, name, cpu in (("7941f509fee6", "web", "50.00%"), ("123456789012", "db", "125.50%"))
    )


def as_json(number, lead="", **more):
    rows = (("web", "50.00%"), ("db", "125.50%"))
    common = {
        "MemUsage": f"{100 + number}MiB / 7.6GiB",
        "NetIO": f"{number}kB / 0B",
        "Container": "79",
    }
    return "".join(
        lead + json.dumps(common | {"Name": n, "CPUPerc": c} | more) + "\n" for n, c in rows
    )


def clock(number):
    return f"12:00:{10 * number:02}"


@pytest.mark.parametrize(
    "one_round",
    [
        lambda n: f"Fri Jan 31 {clock(n)} UTC 2025\n{HEADER}{printed(n)}",
        lambda n: f"=== 2025-01-31 {clock(n)} ===\n{HEADER}{printed(n)}\n",
        lambda n: f"{START_S + 10 * n}\n{printed(n)}",
        lambda n: f"Fri Jan 31 {clock(n)} CET 2025\n{printed(n)}",
        lambda n: f"Fri 31 Jan 2025 {clock(n)} PM CEST\n{printed(n)}",
        lambda n: f"[2025-01-31T{clock(n)}Z] {HEADER}{printed(n, f'[2025-01-31T{clock(n)}Z] ')}",
        lambda n: printed(n, f"{START_S + 10 * n} "),
        lambda n: as_json(n, timestamp=f"2025-01-31T{clock(n)}+00:00"),
        lambda n: as_json(n, ts=START_S + 10 * n),
        lambda n: as_json(n, f"2025-01-31 {clock(n)} "),
        lambda n: f"2025-01-31T{clock(n)}Z\n{as_json(n)}",
    ],
)
def test_docker_stats_is_read_as_people_log_it(read, one_round):
    traces = read("".join(map(one_round, range(3))))
    assert cores(traces) == {"web": 0.5, "db": 1.255}
    db = traces["db"]
    assert db.time_s.tolist() == [START_S, START_S + 10, START_S + 20]
    assert (db.usage["memory"][2], db.usage["net_in"][2], db.backend) == (102 * MIB, 100, "docker")


@pytest.mark.parametrize("one_round", [lambda n: f"\x1b[2J\x1b[H{HEADER}{printed(n)}", as_json])
def test_a_log_without_times_needs_the_step(read, one_round):
    text = "".join(map(one_round, range(3))) + "Error response from daemon: no such container\n"
    with pytest.raises(EvrmError, match="give the time between two, as in --step"):
        read(text)
    web = read(text, step_s=2)["web"]
    assert web.time_s.tolist() == [0, 2, 4]
    assert any("passed over lines that are no figures, first 'Error" in note for note in web.notes)


def answer(*series):
    result = [
        {"metric": labels, "values": [[START_S + 60 * n, str(v)] for n, v in enumerate(values)]}
        for labels, values in series
    ]
    return json.dumps(
        {"status": "success", "data": {"resultType": "matrix", "result": result}}, indent=1
    )


def test_an_answer_says_what_it_holds_by_its_metric_its_name_or_the_option(read):
    rates = answer(({"name": "web"}, [1, "NaN", 2]), ({"job": "db"}, [3, 3, 3]))
    with pytest.raises(EvrmError, match="does not say what it holds: pass --resource cpu"):
        read(rates, "query.json")
    assert cores(read(rates, "query.json", resource="cpu")) == {"web": 1.5, "db": 3}
    assert cores(read(rates, "cpu.json", resource="cpu-percent")) == {"web": 0.015, "db": 0.03}
    assert "by the file's name (--resource)" in read(rates, "CPU.json")["web"].notes[0]

    total = {"__name__": "container_cpu_usage_seconds_total", "name": "web"}
    limit = {"__name__": "container_spec_memory_limit_bytes", "name": "web"}
    hosts = (
        (total | {"instance": "a"}, [0, 60, 0, 60]),
        (total | {"instance": "b"}, [0, 30, 60, 90]),
    )
    traces = read(answer(*hosts, (limit, [1])), "x.json", resource="memory")
    assert cores(traces) == {"a/web": 1, "b/web": 0.5}
    assert list(traces["a/web"].usage) == ["cpu"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"status":"error","error":"bad"}', "holds an error of Prometheus"),
        ('{"status":"success","data":{"resultType":"vector","result":[]}}', "with query_range"),
        (answer(({}, [1, 2]))[:-20], "is no whole answer"),
        (answer(), "has no series of an instance's use"),
        (
            "Time,web\n2025-01-31 12:00:00,50%\n",
            "is in percent: if 100% is one core, pass --resource",
        ),
    ],
)
def test_an_export_that_cannot_be_read_names_the_cure(read, text, message):
    with pytest.raises(EvrmError, match=message):
        read(text, "cpu.json")


def test_grafanas_tables_are_joined_by_instance(tmp_path):
    (tmp_path / "CPU Usage-data-2025-01-31 12_05_00.csv").write_text(
        'sep=,\n"Time","web","{name=""db""}"\n2025-01-31 12:00:00,0.5,\n2025-01-31 12:01:00,1.5,2\n'
    )
    (tmp_path / "Memory-data.csv").write_text(
        f'"Time","web","db"\n{START_S}000,512 MiB,1 GiB\n{START_S + 60}000,1 GiB,1 GiB\n'
    )
    web, db = read_traces(tmp_path)
    assert [values.tolist() for values in web.usage.values()] == [
        [0.5, 1.5],
        [512 * MIB, 1024 * MIB],
    ]
    assert (db.name, db.usage["cpu"][1], db.usage["memory"][0]) == ("db", 2, 1024 * MIB)


def test_twin_columns_stay_apart_and_totals_are_not_counted(read):
    text = f"My panel,,,\n,,,\nweb,Time,web,Total\n1,{START_S},2,3\n1,{START_S + 60},2,3\n"
    assert cores(read(text, "cpu.csv")) == {"web": 1, "web (2)": 2}
    pod = {"namespace": "live", "pod": "db"}
    both = answer((pod, [2, 2]), (pod | {"container": "app"}, [2, 2]))
    assert cores(read(both, "cpu.json")) == {"live/db/app": 2}


def test_logs_of_two_hosts_stay_apart_and_rotated_ones_are_joined(read, tmp_path):
    rounds = (as_json(n, ts=START_S + 10 * n, host=host) for n in range(3) for host in "ab")
    assert len(read("".join(rounds))) == 4
    (logs := tmp_path / "logs").mkdir()
    for n in range(3):
        (logs / f"{n}.log").write_text(printed(n, f"Jan 31 {clock(n)} "))
    assert {t.name: t.time_s.size for t in read_traces(logs)} == {"web": 3, "db": 3}


def test_a_container_at_its_memory_limit_is_short(read):
    line = "{} db 5% {} / 2GiB\n".format
    db = read(line(START_S, "1GiB") + line(START_S + 5, "1.999GiB"))["db"]
    assert np.nan_to_num(db.pressure["memory"]).tolist() == [0, 1]
