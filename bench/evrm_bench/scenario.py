"""A scenario file: tenants, their jobs, the pool, and the policies to compare."""

import os
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, ValidationError, model_serializer, model_validator

from evrm.config.base import Seconds, Section
from evrm.config.load import read_toml
from evrm.config.problems import describe
from evrm.config.schema import SomeBytes, SomeCores, SomeRate
from evrm.core.errors import EvrmError
from evrm.core.resources import GIB, KINDS, MIB, ServiceClass
from evrm.core.units import parse_bytes
from evrm_bench.cached_reads import Reads
from evrm_bench.target_scenario import OUTSIDE as OUTSIDE
from evrm_bench.target_scenario import UNLIMITED as UNLIMITED
from evrm_bench.target_scenario import Span, TargetScenario

STATIC = "static"
OWNER, CONTROL = "owner", "control"  # for mixes; both are the owners' settings
ROOMY, SMALLER = "roomy", "smaller"  # for stacks

Name = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9-]{0,19}$")]
FileBytes = Annotated[float, BeforeValidator(parse_bytes), Field(ge=1, le=GIB)]


class Java(Section):
    program: Name
    size: Annotated[float, Field(gt=0, le=100)] = 1.0
    heap: SomeBytes = 768.0 * MIB
    dacapo_size: Name = "default"


class Fetch(Section):
    file: FileBytes
    parallel: Annotated[int, Field(ge=1, le=1000)] = 50
    fetches: Annotated[int, Field(ge=1, le=10_000_000)] = 1000


class Requests(Section):
    duration: Annotated[Span, Field(ge=1)]
    lead_in: Span = 0.0
    rate: Annotated[float, Field(gt=0, le=5000)] | None = None
    trace: str | None = None
    trace_from: Span = 0.0
    file: FileBytes = 48.0 * 1024

    @model_validator(mode="after")
    def _one_source(self) -> "Requests":
        if (self.rate is None) == (self.trace is None):
            raise ValueError("give either rate or trace")
        return self


class Spin(Section):
    loops: Annotated[int, Field(ge=1, le=64)]


class Memory(Section):
    size: SomeBytes
    growth: SomeRate
    hold: Span


class Job(Section):
    """It starts `at` after the tenant's previous job, the tenant `after`, or the run's start."""

    at: Span = 0.0
    java: Java | None = None
    fetch: Fetch | None = None
    requests: Requests | None = None
    spin: Spin | None = None
    memory: Memory | None = None
    reads: Reads | None = None
    fio: bool = False

    @property
    def endless(self) -> bool:
        return bool(self.spin or self.fio)

    @model_serializer(mode="wrap")
    def _as_first_stored(self, dump: Any) -> dict[str, Any]:
        """Results name their workload by a digest, which a later kind of job must not change."""
        return {k: value for k, value in dump(self).items() if k not in ("reads", "fio") or value}

    @model_validator(mode="after")
    def _one_kind(self) -> "Job":
        kinds = (self.java, self.fetch, self.requests, self.spin, self.memory, self.reads, self.fio)
        if sum(map(bool, kinds)) != 1:
            raise ValueError(
                "a job needs exactly one of java, fetch, requests, spin, memory, reads and fio"
            )
        return self


class Tenant(Section):
    name: Name
    service_class: ServiceClass = Field("standard", alias="class")
    after: Name | None = None
    guest_size: SomeBytes | None = None
    jobs: Annotated[tuple[Job, ...], Field(min_length=1)]

    @property
    def serves_web(self) -> bool:
        return any(job.fetch or job.requests for job in self.jobs)


class Pool(Section):
    cpu: SomeCores | None = None
    memory: SomeBytes
    net: SomeRate | None = None
    disk: Annotated[float, BeforeValidator(KINDS["disk"].parse_ceiling)] | None = None

    @model_serializer(mode="wrap")
    def _as_first_stored(self, dump: Any) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if key != "disk" or value}


class Scenario(Section):
    baselines: ClassVar = (STATIC, UNLIMITED)
    rounds: ClassVar = 3

    version: Literal[1] = 1
    about: str = ""
    metric: Literal["seconds", "p99_s", "short_s"] = "seconds"
    policies: Annotated[tuple[str, ...], Field(min_length=1)]
    settings: tuple[str, ...] = ()
    pool: Pool
    settle: Span = 3.0
    timeout: Annotated[Span, Field(ge=1)] = 600.0
    tenants: Annotated[tuple[Tenant, ...], Field(min_length=1, max_length=64)]

    @property
    def guests(self) -> bool:
        return self.tenants[0].guest_size is not None

    @property
    def jobs(self) -> list[Job]:
        return [job for tenant in self.tenants for job in tenant.jobs]

    @property
    def pool_sizes(self) -> dict[str, float]:
        return {key: size for key, size in self.pool if size}

    @property
    def opted_in(self) -> dict[str, dict[str, Any]]:
        """The daemon's settings for each tenant."""
        only_memory = {"cpu.enable": False} if self.guests else {}
        return {
            tenant.name: {"class": tenant.service_class} | only_memory for tenant in self.tenants
        }

    @property
    def longest_s(self) -> float:
        return self.settle + self.timeout

    @model_validator(mode="after")
    def _consistent(self) -> "Scenario":
        earlier: dict[str, Tenant] = {}
        for tenant in self.tenants:
            if tenant.name in earlier:
                raise ValueError(f"two tenants are named {tenant.name}; rename one")
            if tenant.after and tenant.after not in earlier:
                raise ValueError(f"{tenant.name}: after must name a tenant listed above it")
            if tenant.after and any(job.endless for job in earlier[tenant.after].jobs):
                raise ValueError(f"{tenant.name}: {tenant.after} runs to the end; remove after")
            if any(job.endless for job in tenant.jobs[:-1]):
                raise ValueError(f"{tenant.name}: spin or fio lasts to the end, so put it last")
            if len({(j.reads.size, j.reads.disk_speed) for j in tenant.jobs if j.reads}) > 1:
                raise ValueError(f"{tenant.name}: give its reads jobs one size and disk_speed")
            in_guest = (bool(job.memory or job.reads) for job in tenant.jobs)
            if {tenant.guest_size is not None, *in_guest} != {self.guests}:
                raise ValueError(
                    f"{tenant.name}: give all tenants a guest_size and memory or reads jobs,"
                    " or none"
                )
            earlier[tenant.name] = tenant
        if all(job.endless for job in self.jobs):
            raise ValueError("nothing is measured; add a job other than spin and fio")
        if self.guests == bool(self.pool.cpu) or (self.guests and self.pool.net):
            raise ValueError("pool: containers need cpu, and guests take memory alone")
        if self.pool.disk and not any(job.fio for job in self.jobs):
            raise ValueError("pool.disk needs a fio job")
        if self.metric == "p99_s" and not any(job.requests for job in self.jobs):
            raise ValueError("metric p99_s needs a requests job")
        if self.metric == "short_s" and not self.guests:
            raise ValueError("metric short_s needs guests")
        return self


class Mixes(Section):
    count: Annotated[int, Field(ge=1, le=1000)] = 20
    seed: int = 1
    rounds: Annotated[int, Field(ge=1, le=1000)] = 5
    settle: Annotated[Seconds, Field(le=60)] = 1.2
    window: Annotated[Seconds, Field(ge=1, le=600)] = 3.0


class MixScenario(Section):
    """Tenants are drawn at random, and the pool is the daemon's default."""

    baselines: ClassVar = (OWNER, CONTROL)

    version: Literal[1] = 1
    about: str = ""
    policies: Annotated[tuple[str, ...], Field(min_length=1)]
    settings: tuple[str, ...] = ()
    mixes: Mixes

    @property
    def rounds(self) -> int:
        return self.mixes.rounds


class Service(Section):
    name: Name
    program: Literal["postgres", "redis", "java", "nginx", "python"]
    records: Annotated[int, Field(ge=100, le=1_000_000_000)]  # rows, orders or files
    limit: SomeBytes
    rate: Annotated[float, Field(gt=0, le=100_000)]  # requests a second
    role: Literal["active", "idle", "waking"] = "active"  # a waking one is idle until the end


class Stack(Section):
    skew: Annotated[float, Field(ge=0, le=3)] = 1.0
    warm_up: Span = 20.0  # once, after the services start
    act: Span = 55.0
    latency: Annotated[Span, Field(ge=1)] = 15.0
    throughput: Annotated[Span, Field(ge=1)] = 8.0
    wake: Annotated[Span, Field(ge=1)] = 16.0


class StackScenario(Section):
    """Services that hold data, under their owners' limits. The pool is the daemon's default."""

    baselines: ClassVar = (ROOMY, SMALLER, OUTSIDE)
    rounds: ClassVar = 5

    version: Literal[1] = 1
    about: str = ""
    policies: Annotated[tuple[str, ...], Field(min_length=1)]
    settings: tuple[str, ...] = ()
    stack: Stack
    services: Annotated[tuple[Service, ...], Field(min_length=1, max_length=64)]

    @property
    def pool_sizes(self) -> dict[str, float]:
        return {}

    @property
    def opted_in(self) -> dict[str, dict[str, Any]]:
        return {service.name: {"memory.offload": True} for service in self.services}

    @property
    def longest_s(self) -> float:
        stack = self.stack
        return 2 * (stack.act + stack.latency) + 4 * (stack.throughput + stack.wake) + 60

    def scaled(self, scale: float) -> "StackScenario":
        times = {key: value * scale for key, value in self.stack if key != "skew"}
        return self.model_copy(update={"stack": self.stack.model_copy(update=times)})

    @model_validator(mode="after")
    def _consistent(self) -> "StackScenario":
        names, roles = [s.name for s in self.services], [s.role for s in self.services]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two services are named {twice[0]}; rename one")
        if "active" not in roles or roles.count("waking") != 1:
            raise ValueError("a stack needs an active service, and exactly one that is waking")
        for policy in self.policies:
            for name in filter(policy.strip().startswith, (SMALLER, OUTSIDE)):
                raise ValueError(f"{name} runs only when named; give it as --policy")
        return self


AnyScenario = Scenario | MixScenario | StackScenario | TargetScenario


# By the table that only that kind has.
_KINDS: dict[str, type[AnyScenario]] = {
    "mixes": MixScenario,
    "stack": StackScenario,
    "phases": TargetScenario,
}


def shipped() -> dict[str, Path]:
    here = Path(__file__).resolve().parent
    folder = here / "scenarios"  # in a wheel
    if not folder.is_dir():
        folder = here.parents[1] / "configs" / "scenarios"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def load_scenario(name: str) -> tuple[str, AnyScenario]:
    """A shipped scenario by its name, or a file."""
    path = shipped().get(name, Path(name))
    if not os.access(path, os.F_OK):  # `exists` raises for a closed folder or a long name
        raise EvrmError(
            f"there is no scenario {name!r}; name a file, or one of {', '.join(shipped())}"
        )
    data = read_toml(path, "the scenario's name")
    kind = next((kind for key, kind in _KINDS.items() if key in data), Scenario)
    try:
        return path.stem, kind.model_validate(data)
    except ValidationError as error:
        raise EvrmError(f"{path}: {describe(error, kind)}") from None
