"""Whether the report's advice holds for real programs. As root, on cgroup v1:

python -m benchmarks.verdict [--rounds 5] [shop turns databases pasted]

A stack is recorded on the whole machine, and then run under EVRM inside a cgroup of the size that
its verdict gave, and of a quarter less CPU. It needs Debian's nginx, postgresql and a JDK, and the
Autothrottle traces in the folder `shared` beside the clone.
"""

import asyncio
import json
import tempfile
from pathlib import Path

import yaml

from benchmarks.reaction import main
from benchmarks.services import Service, prepare
from evrm.core.resources import MIB
from tests.engines.harness import start
from tests.lab.docker import CGROUPS

TRACES = Path(__file__).parents[2] / "shared/traces/autothrottle"
CYCLE_S = 30  # an hour of a trace is played in this time


def _rates(trace, peak, shift_s=0):
    hour = [float(line) for line in (TRACES / f"{trace}.txt").read_text().split()]
    cycle = [hour[second * len(hour) // CYCLE_S] for second in range(CYCLE_S)]
    return [peak * rate / max(cycle) for rate in cycle[shift_s:] + cycle[:shift_s]]


def _together(lab, calls):
    async def gathered():
        return await asyncio.gather(*calls)

    with lab.namespace.entered():
        return asyncio.run(gathered())


def _report(lab, directory, load):
    folder = Path(tempfile.mkdtemp(dir=directory))
    with start(lab, folder, "--dry-run", config="") as daemon:
        load()
    return json.loads(daemon.cli("report", "--format", "json").stdout)


def _stack(lab, directory, members):
    """`members` has each one's program and rates, by name."""
    files, host = prepare(directory / "files"), f"{lab.cgroup_parent}/host"
    services, seeds = {}, iter(range(10**6))

    def resize(cores=None, memory_bytes=-1):
        quota_us = round(cores * 100_000) if cores else -1
        (CGROUPS / "cpu" / host / "cpu.cfs_quota_us").write_text(str(quota_us))
        (CGROUPS / "memory" / host / "memory.limit_in_bytes").write_text(str(round(memory_bytes)))

    def read(controller, name):
        return int((CGROUPS / controller / host / f"{controller}.{name}").read_text())

    def used_s():
        return read("cpuacct", "usage") / 1e9

    def play(rates_of=lambda rates: rates):
        calls = [
            services[n].play(rates_of(rates), next(seeds)) for n, (_, rates) in members.items()
        ]
        return dict(zip(members, _together(lab, calls), strict=True))

    def start_afresh():
        lab.clear()
        for name, (program, _) in members.items():
            services[name] = Service(lab, files, name, program, cgroup_parent=f"/{host}")
        with lab.namespace.entered():
            for service in services.values():
                service.wait()
        play(lambda rates: [max(rates)] * 3)

    start_afresh()
    before_s = used_s()
    verdict = _report(lab, directory, lambda: play(lambda rates: 2 * rates))["verdict"]
    recorded_cores = (used_s() - before_s) / (2 * CYCLE_S)
    print(verdict["text"], "Predicted on time:", verdict["on_time"], flush=True)
    cores, memory_bytes = verdict["fits"]["cpu"], verdict["fits"]["memory"]

    def run_on(part):
        """The smaller host keeps its memory, so that it fails by the CPU alone if it does."""
        if part == 1:
            start_afresh()
        resize(part * cores, memory_bytes if part == 1 else -1)
        (CGROUPS / "memory" / host / "memory.max_usage_in_bytes").write_text("0")
        pool = f"cpu={part * cores:.3f},memory={memory_bytes / MIB:.0f}MiB"
        with start(lab, Path(tempfile.mkdtemp(dir=directory)), "--pool", pool, config=""):
            before_s, on_time = used_s(), play()
            used_cores = (used_s() - before_s) / CYCLE_S
        resize()
        return {
            "the worst service's part on time": min(on_time.values()),
            "CPU used, over that in the recording": used_cores / recorded_cores,
            "most memory, MiB": read("memory", "max_usage_in_bytes") / MIB,
            "services ended": sum(not lab.pid(each.container) for each in services.values()),
        }

    return {"at the verdict's size": lambda: run_on(1), "a quarter smaller": lambda: run_on(0.75)}


def shop(lab, directory):
    """Three tiers that peak together."""
    rates = _rates("bursty", 40)
    return _stack(lab, directory, {name: (name, rates) for name in ("nginx", "java", "postgres")})


def turns(lab, directory):
    """Two services whose days are half a cycle apart."""
    early, late = (_rates("diurnal-2", 80, shift_s) for shift_s in (0, CYCLE_S // 2))
    return _stack(lab, directory, {"java": ("java", early), "python": ("python", late)})


def databases(lab, directory):
    members = {
        "orders": ("postgres", _rates("diurnal", 40)),
        "stock": ("postgres", _rates("noisy", 30)),
        "nginx": ("nginx", _rates("noisy", 20, CYCLE_S // 2)),
    }
    return _stack(lab, directory, members)


def pasted(lab, directory):
    """A JVM and PostgreSQL are recorded at a light load, and then run flat out."""
    files, programs = prepare(directory / "files"), ("java", "postgres")

    def started(program, **limits):
        service = Service(lab, files, program, program, scale=10, **limits)
        with lab.namespace.entered():
            return service, service.wait()

    services = [started(program)[0] for program in programs]
    rates = _rates("diurnal", 10) * 11
    report = _report(lab, directory, lambda: _together(lab, [s.play(rates, 0) for s in services]))
    print(text := report["paste"]["Compose"], flush=True)
    limits = yaml.safe_load(text)["services"]

    def measure(limited):
        figures = {}
        for program in programs:
            lab.clear()
            own = dict(limits[program]) if limited else {}
            service, start_s = started(program, nano_cpus=int(own.pop("cpus", 0) * 1e9), **own)
            _together(lab, [service.flat_out(2)])
            (speed,) = _together(lab, [service.flat_out(5)])
            figures |= {f"{program} start, s": start_s, f"{program} answers a second": speed}
        return figures

    return {"no limits": lambda: measure(False), "pasted limits": lambda: measure(True)}


if __name__ == "__main__":
    main(shop, turns, databases, pasted, about=__doc__)
