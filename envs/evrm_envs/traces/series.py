"""Labelled series, as Prometheus has them: which instance each is about, and joining them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from evrm_envs.traces.trace import Floats

Labels = Mapping[str, str]

PROJECT = "container_label_com_docker_compose_project"
SERVICE = "container_label_com_docker_compose_service"
# These tell apart the pieces of one instance's figure, or its lives.
_PIECES = {"__name__", "cpu", "interface", "device", "target_device", "id", "image"}


@dataclass(frozen=True)
class Who:
    host: str
    name: str
    backend: str = ""
    service: str | None = None


def who_is(labels: Labels) -> Who | None:
    """None for a sum that would count instances twice: a whole pod, or a parent cgroup."""
    host, pod = labels.get("instance", ""), labels.get("pod")
    if "backend" in labels and "name" in labels:  # our own
        return Who(host, labels["name"], labels["backend"])
    if "domain" in labels:
        return Who(host, labels["domain"], "libvirt")
    if pod:
        container = labels.get("container", "")
        if container == "POD" or ("id" in labels and not container):
            return None
        name = "/".join(filter(None, (labels.get("namespace"), pod, container)))
        return Who(host, name, "kubernetes")
    if name := labels.get("name", ""):
        service = SERVICE in labels and f"{labels.get(PROJECT, '')}/{labels[SERVICE]}"
        return Who(host, name, "docker", service or None)
    if "id" in labels:
        return None
    return Who("", "/".join(labels[key] for key in sorted(labels.keys() - _PIECES)))


def sums_among(instances: Collection[Who]) -> set[Who]:
    """Pods whose containers are there too."""
    pods = {who.name.rpartition("/")[0] for who in instances if who.backend == "kubernetes"}
    return {who for who in instances if who.backend == "kubernetes" and who.name in pods}


def full_names(instances: Iterable[Who]) -> dict[Who, str]:
    """Namesakes on several hosts are led by their host."""
    hosts = defaultdict(set)
    for who in (found := list(instances)):
        hosts[who.name].add(who.host)
    return {w: f"{w.host}/{w.name}" if len(hosts[w.name]) > 1 else w.name for w in found}


def to_arrays(points: list[list[object]]) -> tuple[Floats, Floats]:
    """From pairs of a time and a number as text. What is no amount is unknown."""
    time_s, values = np.array(points, np.float64).reshape(-1, 2).T
    return time_s, np.where((values >= 0) & (values < np.inf), values, np.nan)


def combined(parts: list[tuple[Floats, Floats]], largest: bool) -> tuple[Floats, Floats]:
    """Several series of one figure: their sum at each time, or their largest."""
    time_s, slots = np.unique(np.concatenate([times for times, _ in parts]), return_inverse=True)
    values, joined = np.concatenate([values for _, values in parts]), np.full(time_s.size, np.nan)
    np.fmax.at(joined, slots, values)
    if largest:
        return time_s, joined
    return time_s, np.where(np.isnan(joined), np.nan, np.bincount(slots, np.nan_to_num(values)))
