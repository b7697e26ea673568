"""A config that is ready to run, with the reason for each setting."""

import glob
import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from evrm.backends import SPECS
from evrm.core.resources import CPU, MEMORY, MIB, STANDARD, show
from evrm.core.units import printable
from evrm.views.advice.neighbours import Harm
from evrm.views.summary import InstanceSummary, Summary

_HEAD = """\
# Written by `evrm report`, which writes over it the next time: copy it before you edit it.
# Try it with: evrm run --dry-run --config THIS_FILE
version = 1"""
_IDLE_CORES = 0.02
_WORTH_OFFLOADING_BYTES = 256 * MIB
_FLAT = 0.8  # its middling work over its peak, for a job that runs as fast as it can

_Setting = tuple[str, str]  # a line of TOML, and its reason


def config_text(summary: Summary, harms: Sequence[Harm]) -> str:
    lines, services = [_HEAD], defaultdict(list)
    if backends := sorted({i.backend for i in summary.instances} & SPECS.keys()):
        lines.append(f"backends = {json.dumps(backends)}")
    if "cgroup" in backends:
        lines.append('# cgroup.root = "/sys/fs/cgroup/NAME"  # fill this in')
    for instance in summary.instances:
        services[instance.service or instance.name].append(instance)
    for name, replicas in sorted(services.items()):
        match = json.dumps(glob.escape(printable(name)), ensure_ascii=False)
        lines += ["", "[[instances]]", f"match = {match}", "enable = true"]
        for line, reason in _settings(replicas[0], harms):  # the one that used most
            lines += [f"# {printable(reason)}", line]
    return "\n".join(lines) + "\n"


def _settings(instance: InstanceSummary, harms: Sequence[Harm]) -> Iterator[_Setting]:
    cpu, memory = instance.use(CPU), instance.use(MEMORY)
    suffered = next((h for h in harms if h.victim is instance and h.culprits), None)
    caused = next((h for h in harms if any(each is instance for each, _ in h.culprits)), None)
    capped = {h.resource: h for h in harms if h.victim is instance and not h.culprits}
    if instance.rank != STANDARD:
        yield f'class = "{instance.service_class}"', "It has this class already."
    elif suffered and not caused:
        yield 'class = "latency"', suffered.text
    elif caused and _runs_flat_out(instance):
        reason = f"It runs flat out like a batch job, and leaves {caused.victim.name} short."
        yield 'class = "best-effort"', f"{reason} Remove this if somebody waits for its answers."
    if suffered:
        yield (
            '# latency = { target = "100ms", probe = "http://127.0.0.1:8080/" }',
            "A target is worth setting here. Only you know its time and its address.",
        )
    if CPU in capped and capped[CPU].short_part > 0.5:
        yield (
            f"cpu = {{ max = {2 * cpu.owner_limit:.3g} }}",
            "It was mostly at its limit, and may take all it is given. This allows twice that.",
        )
    elif suffered and suffered.resource == CPU and (usual := cpu.course.quantile(0.5)) >= 0.05:
        yield (
            f"cpu = {{ min = {usual:.2f} }}",
            "It keeps its usual use, whatever its neighbours do.",
        )
    usual_bytes = memory.course.quantile(0.5)
    if MEMORY in capped:
        yield (
            f'memory = {{ max = "{math.ceil(3 * memory.owner_limit / MIB)}MiB" }}',
            "It was short at its memory limit. This allows three times that, and not just two.",
        )
    elif (
        cpu.course.usage.size
        and cpu.course.quantile(0.9) < _IDLE_CORES
        and usual_bytes >= _WORTH_OFFLOADING_BYTES
        and not (instance.is_guest or instance.backend == "kubernetes")
    ):
        yield (
            "memory = { offload = true }",
            f"It holds {show(MEMORY, usual_bytes)} and is nearly always idle. This needs swap, and"
            " makes it slow to wake.",
        )


def _runs_flat_out(instance: InstanceSummary) -> bool:
    course = instance.use(CPU).course
    peak = course.quantile(0.99)
    working = course.known[course.known > 0.1 * peak]
    return peak >= 0.5 and (working > _FLAT * peak).mean() >= 0.5
