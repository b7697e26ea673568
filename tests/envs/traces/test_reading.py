"""Each format, folders, recordings, limits and the replay grid."""

import gzip
import math
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from evrm.core.errors import EvrmError
from evrm_envs.traces import TraceOptions, files, read_traces, table

NAN = math.nan
PUBLIC = Path(__file__).parents[4] / "shared" / "traces"
needs_public = pytest.mark.skipif(not PUBLIC.is_dir(), reason="the public traces are not here")
RECORDING = (
    "# evrm-recording 1\n"
    "time,instance,backend,class,policy,cpu,memory,net_in,net_out,cpu_share,cpu_pressure\n"
)


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
        return path

    return write


def recorded(time, name, cpu, backend="docker", pressure=""):
    return f"{time},{name},{backend},standard,ddpg,{cpu},1024,,,2,{pressure}\n"


def test_plain_rows_are_sorted_and_split_and_unknown_is_not_zero(write):
    web, db = read_traces(write("a.csv", "time,instance,cpu\n9,web,\n3,db,0\n3,web,1\n3,web,2\n"))
    assert (web.name, web.format, web.step_s, list(web.usage)) == ("web", "plain", 6, ["cpu"])
    assert_array_equal(web.time_s, [3, 9])
    assert_array_equal(web.usage["cpu"], [1.5, NAN])
    assert_array_equal(db.usage["cpu"], [0])
    assert "rows that repeat a time were averaged (1 of 3)" in web.notes


def test_bitbrains_is_in_cores_and_bytes_and_an_off_vm_is_unknown(write):
    text = (
        "Timestamp [ms];CPU cores;CPU usage [MHZ];CPU usage [%];Memory usage [KB];"
        "Network received throughput [KB/s];Network transmitted throughput [KB/s]\n"
        "1400000000;4;2000.0;25.0;1.5E3;2.0;0.5\n1400000300;0;0.0;0.0;0.0;0.0;0.0\n"
    )
    (vm,) = read_traces(write("7.csv.gz", text.replace(";", ";\t")))
    assert (vm.name, vm.format, vm.step_s, vm.time_s[0]) == ("7", "bitbrains", 300, 1.4e9)
    assert_array_equal(
        list(vm.usage.values()), [[1, NAN], [1_536_000, NAN], [2048, NAN], [512, NAN]]
    )


def test_materna_has_day_first_dates_and_decimal_commas(write):
    text = (
        '"Timestamp";"CPU cores";"CPU usage [%]";"Memory usage [KB]";"Memory usage [%]"\n'
        '"02.01.1970 00:05:00";"2";"12,5";"100";"1,25"\n'
    )
    (vm,) = read_traces(write("vm.csv", text))
    assert (vm.format, vm.time_s[0]) == ("materna", 86_700)
    assert_allclose(list(vm.usage.values()), [[0.25], [102_400]])


def test_nezha_ignores_its_corrupt_timestamp_column(write):
    text = (
        "Time,TimeStamp,PodName,CpuUsage(m),MemoryUsage(Mi),NetworkReceiveBytes,"
        "NodeNetworkReceiveBytes\n1970-01-01 00:01:00.5 +0000 UTC m=+0.25,999,shop-1,250,2,70,9\n"
    )
    (pod,) = read_traces(write("x_metric.csv", text))
    assert (pod.name, pod.format, pod.time_s[0]) == ("shop-1", "nezha", 60.5)
    assert_allclose(list(pod.usage.values()), [[0.25], [2 * 2**20], [70]])


def test_docker_stats_counters_become_rates(write):
    text = """TimeStamp,Container,Name,CPUPerc,MemUsage,NetIO
2025-01-01 00:00:00,ab,web,150.00%,1.5GiB / 4GiB,990kB / 1kB
2025-01-01 00:00:00,ALL,All Containers,150.00%,"1,536.00 MB",0 MB / 0 MB
2025-01-01 00:00:10,ab,web,50.00%,512MiB / 4GiB,1.01MB / 3kB
2025-01-01 00:00:20,ab,web,--,1MiB / 4GiB,10B / 4kB
2025-01-01 00:00:30,ab,web,0.00%,0B / 0B,0B / 0B
"""
    (web,) = read_traces(write("run.csv", text))
    assert_allclose(web.usage["cpu"], [1.5, 0.5, NAN, NAN])
    assert_allclose(web.usage["memory"], [1.5 * 2**30, 2**29, 2**20, NAN])
    assert_allclose(web.usage["net_in"], [NAN, 2000, NAN, NAN])
    assert_allclose(web.usage["net_out"], [NAN, 200, 100, NAN])


def test_request_rates_become_cpu_at_a_stated_cost(write):
    path = write("load.txt", "100\n250\n\n50\n")
    (load,) = read_traces(path)
    assert_array_equal(load.time_s, [0, 1, 2])
    assert_allclose(load.usage["cpu"], [1, 2.5, 0.5])
    assert "10 ms a request" in load.notes[0]
    assert read_traces(path, TraceOptions(request_cpu_ms=2))[0].usage["cpu"][0] == 0.2
    with pytest.raises(EvrmError, match="--request-cpu-ms is 0"):
        TraceOptions(request_cpu_ms=0)


def test_a_recording_is_one_trace_an_instance(write, tmp_path):
    write("00.csv.gz", RECORDING + recorded(1, "web", 1, pressure=0.5) + recorded(1, "'=x", 3))
    write("01.csv", RECORDING + recorded(2, "web", "") + recorded(3.001, "web", 2) + "4,web,doc")
    write("02.csv", RECORDING)
    web, formula = read_traces(tmp_path)
    assert (web.name, web.format, web.step_s, formula.name) == ("web", "recording", 1, "=x")
    assert list(web.usage) == ["cpu", "memory"]
    assert_array_equal(web.usage["cpu"], [1, NAN, 2])
    assert_array_equal(web.pressure["cpu"], [0.5, NAN, NAN])
    assert formula.pressure == {}


def test_a_recording_cut_anywhere_yields_no_false_value(write):
    last = recorded(20, "web", 1.25, pressure=0.75)
    for length in range(len(last)):
        text = RECORDING + recorded(19, "web", 1.25, pressure=0.75) + last[:length]
        (web,) = read_traces(write("00.csv", text))
        assert set(web.time_s) <= {19, 20}
        assert set(web.usage["cpu"]) == {1.25}
        assert np.nanmin(web.pressure["cpu"]) == 0.75


def test_a_recording_survives_a_restart_and_a_crash_while_compressing(write, tmp_path):
    text = RECORDING + recorded(1, "web", 1) + "2,web,d\0\0\n" + RECORDING + recorded(3, "web", 3)
    write("00.csv", text)
    (tmp_path / "00.csv.gz").write_bytes(gzip.compress(text.encode())[:40])
    assert_array_equal(read_traces(tmp_path)[0].usage["cpu"], [1, 3])


def test_a_cut_line_that_a_restart_wrote_onto_is_dropped(write):
    text = RECORDING + recorded(1, "web", 1) + "2,we" + recorded(3, "web", 3)
    (web,) = read_traces(write("00.csv", text))
    assert_array_equal(web.time_s, [1])
    assert "dropped line 4 of 00.csv, which was cut short" in web.notes


def test_a_container_and_a_guest_of_one_name_stay_apart(write):
    path = write("00.csv", RECORDING + recorded(1, "web", 1) + recorded(1, "web", 2, "libvirt"))
    assert [trace.name for trace in read_traces(path)] == ["docker/web", "libvirt/web"]


def test_a_newer_recording_is_refused_even_among_good_files(write, tmp_path):
    write("00.csv", RECORDING + recorded(1, "web", 1))
    write("01.csv", "# evrm-recording 2\nanything\n")
    with pytest.raises(EvrmError, match=r"01\.csv is evrm-recording version '2'.*upgrade"):
        read_traces(tmp_path)


def test_folders_are_searched_and_namesakes_told_apart(write, tmp_path):
    for name in ("july/10.csv", "july/2.CSV", "august/2.csv.gz", ".git/3.csv"):
        write(name, "time,cpu\n0,1\n")
    write("README.txt", "time,cpu\n")
    write("notes.md", "hello")
    write("prices.csv", "item,price\ntea,3\n")
    (tmp_path / "july" / "loop").symlink_to(tmp_path)
    skipped = []
    traces = read_traces(tmp_path, on_skip=skipped.append)
    assert [trace.name for trace in traces] == ["august/2", "july/2", "10"]
    assert ["prices.csv" in reason for reason in skipped] == [False, True]
    assert "by its suffix" in skipped[0]


def test_plain_files_join_only_if_they_follow_on(write, tmp_path):
    write("a.csv", "time,instance,cpu\n0,web,1\n1,web,1\n0,db,1\n1,db,1\n")
    write("b.csv", "time,instance,cpu\n2,web,2\n0,db,2\n1,db,2\n")
    sizes = {trace.name: trace.time_s.size for trace in read_traces(tmp_path)}
    assert sizes == {"web": 3, "a/db": 2, "b/db": 2}


def test_missing_empty_and_damaged_input(tmp_path):
    with pytest.raises(EvrmError, match="No traces in"):
        read_traces(tmp_path)
    with pytest.raises(EvrmError, match=r"Cannot read .*No such file"):
        read_traces(tmp_path / "a.csv.gz")
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"time,cpu\n0,1\n")[:-6])
    with pytest.raises(EvrmError, match="damaged or cut gzip"):
        read_traces(tmp_path)


def test_a_file_past_the_limit_is_refused_unread(tmp_path, monkeypatch):
    with (tmp_path / "big.csv").open("wb") as file:
        file.truncate(files.MAX_FILE_BYTES + 1)
    monkeypatch.delattr(files, "read_bytes")
    with pytest.raises(EvrmError, match="limit of 256 MiB a file"):
        read_traces(tmp_path)


@pytest.mark.parametrize("limit", ["MAX_FILE_BYTES", "MAX_TOTAL_BYTES"])
def test_limits_count_unpacked_bytes_that_gzip_understates(tmp_path, monkeypatch, limit):
    members = gzip.compress(b"time,cpu\n" + b"0,1\n" * 5000) + gzip.compress(b"0,1\n")
    (tmp_path / "a.csv.gz").write_bytes(members)
    monkeypatch.setattr(files, limit, 10_000)
    with pytest.raises(EvrmError, match="over the limit"):
        read_traces(tmp_path)


def test_of_a_recording_past_the_limit_the_newest_part_is_read(write, tmp_path, monkeypatch):
    for hour in range(4):
        write(f"20250131T0{hour}0000Z.csv.gz", text := RECORDING + recorded(hour, "web", 1))
    monkeypatch.setattr(files, "MAX_TOTAL_BYTES", 2.5 * len(text))
    skipped = []
    (web,) = read_traces(tmp_path, on_skip=skipped.append)
    assert_array_equal(web.time_s, [2, 3])
    assert ["T010000Z.csv.gz and the recording before it" in line for line in skipped] == [True]


def test_a_recording_may_be_pruned_while_it_is_read(write, tmp_path, monkeypatch):
    newest = write("20250131T010000Z.csv", RECORDING + recorded(1, "web", 1))
    listed = [tmp_path / "20250131T000000Z.csv.gz", newest]
    monkeypatch.setattr(files, "find_files", lambda *_: listed)
    assert_array_equal(read_traces(tmp_path)[0].time_s, [1])


def test_reading_takes_at_most_four_times_the_size_of_the_file(write, monkeypatch):
    monkeypatch.setattr(table, "CHUNK_CELLS", 2**10)  # scaled down with the file
    rows = (f"{1738332300 + i // 5},web-{i % 5},0.{i % 97},{i}\n" for i in range(60_000))
    path = write("a.csv", "time,instance,cpu,memory\n" + "".join(rows))
    read_traces(write("warm-up.csv", "time,cpu\n0,1\n"))
    # Python's own count includes the whole buffer that a read reserves.
    monkeypatch.setattr(files, "MAX_FILE_BYTES", path.stat().st_size)
    tracemalloc.start()
    try:
        traces = read_traces(path)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert sum(trace.time_s.size for trace in traces) == 60_000
    assert peak_bytes < 4 * path.stat().st_size


def test_the_grid_absorbs_jitter_and_keeps_gaps_unknown(write):
    text = "time,cpu,memory\n0,1,1\n9,2,2\n19,3,3\n29,5,5\n60,6,6\n70,7,7\n"
    (trace,) = read_traces(write("a.csv", text))
    assert_array_equal(trace.on_grid().time_s, np.arange(0, 80, 10))
    assert_array_equal(trace.on_grid().usage["cpu"], [1, 2, 3, 5, NAN, NAN, 6, 7])
    assert_array_equal(trace.on_grid(fill_s=10).usage["cpu"], [1, 2, 3, 5, 5, NAN, 6, 7])
    assert_array_equal(trace.on_grid(fill_s=math.inf).usage["cpu"], [1, 2, 3, 5, 5, 5, 6, 7])
    assert_array_equal(trace.on_grid(20).usage["cpu"], [1.5, 4, NAN, 6.5])
    assert_array_equal(trace.on_grid(20).usage["memory"], [2, 5, NAN, 7])
    assert_array_equal(trace.on_grid(5).usage["cpu"][:8], [1, 1, 2, 2, 3, 3, 5, NAN])
    for step_s in (0, NAN, 1e-9):
        with pytest.raises(EvrmError, match="step"):
            trace.on_grid(step_s)


@needs_public
@pytest.mark.parametrize(
    ("name", "rows", "cores", "means"),
    [
        ("26", 8623, 4, [2.604, 682864.1, 60.289, 40.080]),
        ("53", 8623, 8, [49.571, 2556741.0, 143.942, 4.863]),
        ("155", 8621, 4, [1.460, 124580.1, 3.349, 0.030]),
    ],
)
def test_published_bitbrains_means(name, rows, cores, means):
    (vm,) = read_traces(PUBLIC / "bitbrains" / f"{name}.csv")
    assert (vm.time_s.size, vm.time_s[0], vm.time_s[-1]) == (rows, 1375308176, 1377899901)
    found = np.array([values.mean() for values in vm.usage.values()])
    assert_allclose(found / [cores / 100, 1024, 1024, 1024], means, rtol=1e-6, atol=6e-4)


@needs_public
def test_the_other_published_sets():
    pods = read_traces(PUBLIC / "nezha")
    assert [(pod.time_s.size, pod.step_s) for pod in pods] == [(1209, 60)] * 10
    containers = read_traces(PUBLIC / "docker-stats")
    assert sorted(c.time_s.size for c in containers) == [11] * 5 + [16] * 5 + [124] * 5
    assert max(c.usage["cpu"].max() for c in containers) == pytest.approx(7.1533)
    loads = {t.name: round(t.usage["cpu"].mean(), 4) for t in read_traces(PUBLIC / "autothrottle")}
    assert loads == {"bursty": 1.6327, "diurnal": 2.6258, "diurnal-2": 2.2836, "noisy": 1.5748}
    (vm,) = read_traces(PUBLIC / "materna")
    assert (vm.time_s.size, vm.time_s[0], vm.step_s) == (36, 1446681600, 300)
