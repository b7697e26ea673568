"""The memory that reading a trace takes. `python -m benchmarks.trace_memory [SHAPE ...]`, on Linux.

Each shape is written to a temporary file of the size limit, and read in a fresh process.
"""

import argparse
import gzip
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import count
from pathlib import Path

from evrm.core.resources import MIB
from evrm_envs.traces import MAX_FILE_BYTES, read_traces

START_S = 1_738_332_300


def date(second: int, pattern: str = "%Y-%m-%d %H:%M:%S") -> str:
    return time.strftime(pattern, time.gmtime(START_S + second))


# The header, and row number i.
SHAPES: dict[str, tuple[str, Callable[[int], str]]] = {
    "narrow": ("time,cpu\n", lambda i: f"{i},{i % 9}\n"),
    "narrow-unsorted": ("time,cpu\n", lambda i: f"{i * 7919 % 99_999_989},{i % 9}\n"),
    "narrow-repeats": ("time,cpu\n", lambda i: f"{START_S + i // 2},0.{i % 97}\n"),
    "narrow-digits": ("time,cpu,memory,net_in,net_out\n", lambda i: f"{i},1,2,3,4\n"),
    "narrow-names": ("time,vm,cpu\n", lambda i: f"{i // 10},{'abcdefghij'[i % 10]},1\n"),
    "instances": (
        "time,instance,cpu,memory\n",
        lambda i: f"{START_S + i // 500},web-{i % 500},0.{i % 97},{i % 4096}Mi\n",
    ),
    "wide": (
        "time,cpu,memory," + ",".join(f"other{k}" for k in range(500)) + "\n",
        lambda i: f"{i},0.5,1024," + ",".join(map(str, range(i, i + 500))) + "\n",
    ),
    "spreadsheet": (
        "\ufefftime;cpu;memory\r\n",
        lambda i: f"{date(i, '%d.%m.%Y %H:%M:%S')};0,{i % 97};{1 + i % 900}\u202f048\r\n",
    ),
    "clock": ("time,cpu\n", lambda i: f"{date(i, '%H:%M:%S')},{i % 9}\n"),
    "emoji": ("time,instance,cpu\n", lambda i: f"{START_S + i},web-\N{ROCKET},0.{i % 97}\n"),
    "recording.gz": (
        "# evrm-recording 1\ntime,instance,backend,cpu,memory,net_in,net_out,cpu_pressure\n",
        lambda i: (
            f"{START_S + i // 50}.25,web-{i % 50},docker,0.{i % 997},{i},{i % 9973},80,0.01\n"
        ),
    ),
    "bitbrains": (
        "Timestamp [ms];\tCPU cores;\tCPU usage [MHZ];\tCPU usage [%];\tMemory usage [KB];\t"
        "Network received throughput [KB/s];\tNetwork transmitted throughput [KB/s]\n",
        lambda i: f"{START_S + i};\t4;\t{i % 9973}.5;\t{i % 97}.25;\t{i}.0;\t0.0;\t1.5\n",
    ),
    "docker-stats": (
        "TimeStamp,Name,CPUPerc,MemUsage,NetIO\n",
        lambda i: (
            f"{date(i // 5)},web-{i % 5},{i % 97}.25%,{i % 997}MiB / 4GiB,{i // 999}kB / 1MB\n"
        ),
    ),
    "request-rates": ("", lambda i: f"{100 + i % 300}\n"),
}


def write(path: Path, shape: str, size_bytes: int) -> None:
    header, row = SHAPES[shape]
    with gzip.open(path, "wb", 1) if shape.endswith(".gz") else path.open("wb") as file:
        written_bytes = file.write(header.encode())
        for start in count(step=100):
            rows = "".join(map(row, range(start, start + 100))).encode()
            if written_bytes + len(rows) > size_bytes:
                return
            written_bytes += file.write(rows)


def status_mib(key: str) -> float:
    return int(re.findall(rf"{key}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) / 1024


def measure(path: Path) -> tuple[float, float, float, float]:
    """MiB resident before, MiB at the peak, MiB of the result, and seconds."""
    before_mib, start_s = status_mib("VmRSS"), time.monotonic()
    traces = read_traces(path)
    arrays = [a for t in traces for a in (t.time_s, *t.usage.values(), *t.pressure.values())]
    result_mib = sum(array.nbytes for array in arrays) / MIB
    return before_mib, status_mib("VmHWM"), result_mib, time.monotonic() - start_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", help=f"any of {', '.join(SHAPES)} (default: all)")
    parser.add_argument("--mib", type=int, default=MAX_FILE_BYTES // MIB, help="the file's size")
    arguments = parser.parse_args()
    if unknown := set(arguments.shapes) - set(SHAPES):
        parser.error(f"no shape is called {', '.join(unknown)}; see --help")
    print(f"{'SHAPE':16} GROWTH/SIZE  RESULT/SIZE  PEAK MiB  SECONDS")
    for shape in arguments.shapes or SHAPES:
        fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with tempfile.TemporaryDirectory() as folder, fresh:
            write(path := Path(folder, shape), shape, arguments.mib * MIB)
            before_mib, peak_mib, result_mib, seconds = fresh.submit(measure, path).result()
        growth, result = (peak_mib - before_mib) / arguments.mib, result_mib / arguments.mib
        print(
            f"{shape:16} {growth:11.1f} {result:12.1f} {peak_mib:9.0f} {seconds:8.0f}", flush=True
        )


if __name__ == "__main__":
    main()
