"""History from a Prometheus server: cAdvisor's, the kubelet's, a libvirt exporter's or our own."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import requests

from evrm.core.errors import EvrmError
from evrm_envs.traces.series import PROJECT, SERVICE, Who, full_names, to_arrays, who_is
from evrm_envs.traces.trace import RESOURCES, Floats, Trace

_MOST_POINTS = 11_000  # of a series in one answer; Prometheus refuses more
_PAGE_SAMPLES = 300_000
_FIRST_PAGE_POINTS = 120
_TIMEOUT_S = 150  # Prometheus gives a query two minutes by default
_TOO_MUCH = ("too many samples", "timed out", "timeout", "exceed", "limit")


@dataclass(frozen=True)
class _Exporter:
    """In its queries, `{}` takes the selectors and `[]` the step."""

    title: str
    selector: str
    by: str
    usage: dict[str, str]
    throttled: str = ""
    limits: tuple[tuple[str, str], ...] = ()
    host: tuple[tuple[str, str], ...] = ()


def _rate(counter: str) -> str:
    """A step may hold only one scrape, and then the last two are the nearest."""
    return f"(rate({counter}{{}}[]) or (irate({counter}{{}}[5m]) and {counter}{{}}))"


def _over_step(function: str, gauge: str) -> str:
    return f"({function}_over_time({gauge}{{}}[]) or {gauge}{{}})"


def _cadvisor(title: str, selector: str, by: str, usage: dict[str, str]) -> _Exporter:
    periods = (_rate(f"container_cpu_cfs_{each}periods_total") for each in ("throttled_", ""))
    return _Exporter(
        title,
        selector,
        by,
        usage
        | {
            "cpu": _rate("container_cpu_usage_seconds_total"),
            "memory": _over_step("max", "container_memory_working_set_bytes"),
        },
        " / ".join(periods),
        (
            ("cpu", "container_spec_cpu_quota{} / container_spec_cpu_period{}"),
            ("memory", "container_spec_memory_limit_bytes{}"),
        ),
        (("cpu", "machine_cpu_cores{}"), ("memory", "machine_memory_bytes{}")),
    )


_OURS = {"cpu": "cores", "memory": "bytes"}
_EXPORTERS = (
    _cadvisor(
        "the kubelet", 'pod!="",container!="",container!="POD"', "namespace,pod,container", {}
    ),
    _cadvisor(
        "cAdvisor",
        'name!="",pod=""',
        f"name,{PROJECT},{SERVICE}",
        {
            "net_in": _rate("container_network_receive_bytes_total"),
            "net_out": _rate("container_network_transmit_bytes_total"),
        },
    ),
    _Exporter(
        "a libvirt exporter",
        'domain!=""',
        "domain",
        {
            "cpu": _rate("libvirt_domain_info_cpu_time_seconds_total"),
            # A guest that reports nothing counts at its whole size.
            "memory": "(libvirt_domain_memory_stats_available_bytes{}"
            " - libvirt_domain_memory_stats_usable_bytes{} > 0)"
            " or libvirt_domain_info_memory_usage_bytes{}",
            "net_in": _rate("libvirt_domain_interface_stats_receive_bytes_total"),
            "net_out": _rate("libvirt_domain_interface_stats_transmit_bytes_total"),
        },
        limits=(
            ("cpu", "libvirt_domain_info_virtual_cpus{}"),
            ("memory", "libvirt_domain_info_maximum_memory_bytes{}"),
        ),
    ),
    _Exporter(
        "EVRM",
        'name!=""',
        "name,backend",
        {
            "cpu": _over_step("avg", "evrm_instance_cpu_usage_cores"),
            "memory": _over_step("max", "evrm_instance_memory_usage_bytes"),
            "net_in": _over_step("avg", "evrm_instance_net_in_usage_bytes_per_second"),
            "net_out": _over_step("avg", "evrm_instance_net_out_usage_bytes_per_second"),
        },
        'evrm_instance_pressure_ratio{} and evrm_instance_pressure_ratio{resource="cpu"}',
        tuple((r, f"evrm_instance_{r}_owner_limit_{unit}{{}}") for r, unit in _OURS.items()),
        tuple((r, f"evrm_pool_{r}_{unit}{{}}") for r, unit in _OURS.items()),
    ),
)


@dataclass(frozen=True)
class Server:
    url: str
    since_s: float
    until_s: float
    step_s: float
    selector: str = ""  # such as instance="host-1:8080"
    token: str | None = None


class _TooMuchError(EvrmError):
    """A smaller page may do."""


class _Client:
    def __init__(self, server: Server) -> None:
        try:
            url = urlsplit(server.url if "://" in server.url else f"http://{server.url}")
        except ValueError:
            raise EvrmError("--prometheus is no address: write http://HOST:9090.") from None
        self._server, self.session = server, requests.Session()
        path = url.path.rstrip("/").removesuffix("/graph").removesuffix("/api/v1")
        self._route = f"{url.scheme}://{url.netloc}{path}/api/v1/query_range"
        self.address = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{path}"  # without a password
        if server.token:
            self.session.headers["Authorization"] = f"Bearer {server.token}"
        first, last = (math.floor(t / server.step_s) for t in (server.since_s, server.until_s))
        self.first_s, self.points = first * server.step_s, last - first + 1
        self.warnings: dict[str, None] = {}

    def pages(self, query: str, selector: str, every: int = 1) -> Iterator[tuple[int, list[Any]]]:
        """How many points are done, and the series of those since the last page."""
        selectors = ",".join(filter(None, (selector, self._server.selector.strip("{} "))))
        query = query.replace("[]", f"[{self._server.step_s:.0f}s]").replace(
            "{}", f"{{{selectors}}}"
        )
        done, size, most = (self.points - 1) % every, _FIRST_PAGE_POINTS, _MOST_POINTS
        while done < self.points:
            end = min(done + size * every, self.points)
            try:
                found = self._ask(query, done, end - 1, every)
            except _TooMuchError:
                size = most = math.ceil((end - done) / every) // 2
                if not size:
                    raise
                continue
            done, size = end, min(max(_PAGE_SAMPLES // max(len(found), 1), 1), 8 * size, most)
            yield done, found

    def _ask(self, query: str, first: int, last: int, every: int) -> list[Any]:
        step_s = self._server.step_s
        times = {"start": self.first_s + first * step_s, "end": self.first_s + last * step_s}
        try:
            reply = self.session.get(
                self._route,
                params={"query": query, "step": step_s * every, **times},
                timeout=_TIMEOUT_S,
                allow_redirects=False,
            )
        except (requests.RequestException, ValueError) as error:
            cause = "a certificate is not trusted" if "CERTIFICATE" in str(error) else "no answer"
            raise EvrmError(f"Cannot read {self.address}: {cause}; check --prometheus.") from None
        if reply.status_code in (401, 403):
            raise EvrmError(f"{self.address} refuses access: give a valid token with --token-file.")
        if reply.is_redirect:
            raise EvrmError(
                f"{self.address} redirects, which is not followed: give the final address."
            )
        try:
            answer = reply.json()
            if answer["status"] == "success":
                self.warnings |= dict.fromkeys(
                    f"the server warns: {w}" for w in answer.get("warnings", ())
                )
                return list(answer["data"]["result"])
            problem = " ".join(str(answer["error"]).split())[:200]
        except (ValueError, KeyError, TypeError):
            problem = f"it answers with status {reply.status_code}, and not as Prometheus does"
        too_much = reply.status_code in (413, 503, 504) or any(w in problem for w in _TOO_MUCH)
        cure = "choose fewer series with --selector" if too_much else "check it, and any --selector"
        raise (_TooMuchError if too_much else EvrmError)(f"{self.address}: {problem}; {cure}.")


def read_prometheus(
    server: Server,
    resources: Collection[str] = RESOURCES,
    progress: Callable[[str, int, int], None] = lambda stage, done, count: None,
) -> list[Trace]:
    """One trace for each instance that has series of CPU use."""
    client, traces = _Client(server), list[Trace]()
    with contextlib.closing(client.session):
        for exporter in _EXPORTERS:
            # Ours would repeat the others' instances.
            if not (exporter is _EXPORTERS[-1] and traces):
                traces += _read(client, server, exporter, resources, progress)
    if not traces:
        known = ", ".join(exporter.title for exporter in _EXPORTERS)
        raise EvrmError(
            f"{client.address} has no CPU use from any of {known} in that time: check --since and"
            " any --selector."
        )
    return traces


def _read(
    client: _Client,
    server: Server,
    exporter: _Exporter,
    resources: Collection[str],
    progress: Callable[[str, int, int], None],
) -> Iterator[Trace]:
    def fetch(title: str, query: str) -> dict[Who, list[tuple[Floats, Floats]]]:
        parts = defaultdict(list)
        for done, found in client.pages(query, exporter.selector):
            for series in found:
                if who := who_is(series["metric"]):
                    parts[who].append(to_arrays(series["values"]))
            if parts:
                progress(f"reading {title} from {exporter.title}", done, client.points)
        return parts

    def latest(query: str, selector: str) -> Iterator[tuple[dict[str, str], float]]:
        for _, found in client.pages(query, selector, every=max(client.points // 50, 1)):
            yield from ((series["metric"], float(series["values"][-1][1])) for series in found)

    by = f"by (instance,{exporter.by})"
    if not (cpu := fetch("cpu", f"sum {by} ({exporter.usage['cpu']})")):
        return
    read = {"cpu": cpu}
    for resource in (r for r in RESOURCES[1:] if r in resources and r in exporter.usage):
        joining = (
            "max" if resource == "memory" else "sum"
        )  # a restart leaves two series for a while
        read[resource] = fetch(resource, f"{joining} {by} ({exporter.usage[resource]})")
    throttled = (
        fetch("throttling", f"max {by} ({exporter.throttled}) > 0") if exporter.throttled else None
    )
    limits: dict[Who | None, dict[str, float]] = defaultdict(dict)
    for resource, query in exporter.limits:
        for labels, amount in latest(f"max {by} ({query}) > 0", exporter.selector):
            limits[who_is(labels)][resource] = amount
    hosts: dict[str, dict[str, float]] = defaultdict(dict)
    for resource, query in exporter.host:
        for labels, amount in latest(f"max by (instance) ({query})", ""):
            hosts[labels.get("instance", "")][resource] = amount

    notes = [f"series of {exporter.title}", *client.warnings]
    notes += [f"found no {r} of {exporter.title}" for r in resources if not read.get(r)]
    for who, name in full_names(cpu).items():
        time_s = np.concatenate([times for times, _ in cpu[who]])
        usage = {
            r: _at(time_s, parts.pop(who), np.nan) for r, parts in read.items() if who in parts
        }
        pressure = {} if throttled is None else {"cpu": _at(time_s, throttled.get(who, []), 0)}
        yield Trace(
            name,
            "prometheus",
            time_s,
            usage,
            server.step_s,
            tuple(notes),
            pressure,
            who.backend,
            who.service,
            {"cpu": math.inf, "memory": math.inf} | limits[who],
            who.host,
            hosts[who.host],
        )


def _at(time_s: Floats, parts: list[tuple[Floats, Floats]], otherwise: float) -> Floats:
    found = np.full(time_s.size, otherwise, np.float64)
    for times, values in parts:
        _, ours, theirs = np.intersect1d(time_s, times, assume_unique=True, return_indices=True)
        found[ours] = values[theirs]
    return found
