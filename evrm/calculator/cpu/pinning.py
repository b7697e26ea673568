"""Choosing cores for the `exclusive` and `reserved` classes."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from evrm.core.contracts import Core
from evrm.core.resources import BEST_EFFORT, EXCLUSIVE


@dataclass(frozen=True)
class PinRequest:
    key: Hashable
    rank: int
    cpu_count: int


@dataclass(frozen=True)
class Placement:
    pinned: Mapping[Hashable, tuple[int, ...]]
    refused: Mapping[Hashable, str]
    shared: tuple[int, ...] | None  # None while nothing is pinned
    not_exclusive: tuple[int, ...] | None

    def cpus(self, key: Hashable, rank: int) -> tuple[int, ...] | None:
        return self.pinned.get(key) or (self.not_exclusive if rank == BEST_EFFORT else self.shared)


def place(requests: Sequence[PinRequest], cores: Sequence[Core]) -> Placement:
    """Serve requests in the order given, each within one NUMA node; leave the rest a core."""
    free = sorted(cores, key=lambda core: core.cpus, reverse=True)  # CPU 0 goes last
    pinned, refused = {}, {}
    exclusive: set[int] = set()
    for request in requests:
        choices = [_take(request.cpu_count, free, node) for node in {core.node for core in free}]
        chosen = max((c for c in choices if c), key=lambda c: c[0].cpus, default=[])
        if not chosen:
            refused[request.key] = f"no NUMA node has {request.cpu_count} free CPUs"
        elif len(chosen) == len(free):
            refused[request.key] = "it would leave no core for the other instances"
        else:
            free = [core for core in free if core not in chosen]
            pinned[request.key] = _cpus(chosen)
            exclusive.update(_cpus(chosen) if request.rank == EXCLUSIVE else ())
    not_exclusive = tuple(cpu for cpu in _cpus(cores) if cpu not in exclusive)
    return Placement(
        pinned, refused, _cpus(free) if pinned else None, not_exclusive if exclusive else None
    )


def _take(cpu_count: int, free: Sequence[Core], node: int) -> list[Core]:
    taken = []
    for core in free:
        if core.node == node:
            taken.append(core)
            if len(_cpus(taken)) >= cpu_count:
                return taken
    return []


def _cpus(cores: Sequence[Core]) -> tuple[int, ...]:
    return tuple(sorted(cpu for core in cores for cpu in core.cpus))
