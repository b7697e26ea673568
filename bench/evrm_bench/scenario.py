"""A scenario file: tenants, their jobs, the pool, and the policies to compare."""

import os
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, ValidationError, model_serializer, model_validator

from evrm.calculator.policy.catalogue import make_policy
from evrm.config.base import Seconds, Section
from evrm.config.load import read_toml
from evrm.config.problems import describe
from evrm.config.schema import Config, SomeBytes, SomeCores, SomeRate
from evrm.core.errors import EvrmError
from evrm.core.resources import CLASSES, GIB, MIB, ServiceClass
from evrm.core.units import parse_bytes
from evrm_bench.cached_reads import Reads

STATIC, UNLIMITED = "static", "unlimited"
OWNER, CONTROL = "owner", "control"  # for mixes; both are the owners' settings
_WITHOUT_EVRM = (STATIC, UNLIMITED, OWNER, CONTROL)
# Settings that cannot widen what the daemon manages.
_SETTINGS = ("objective", "interval", "refinement.", "guard.", "docker.cpu_writes")

Name = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9-]{0,19}$")]
Span = Annotated[Seconds, Field(le=86_400)]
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

    @model_serializer(mode="wrap")
    def _as_first_stored(self, dump: Any) -> dict[str, Any]:
        """Results name their workload by a digest, which a later kind of job must not change."""
        return {key: value for key, value in dump(self).items() if key != "reads" or value}

    @model_validator(mode="after")
    def _one_kind(self) -> "Job":
        kinds = (self.java, self.fetch, self.requests, self.spin, self.memory, self.reads)
        if sum(map(bool, kinds)) != 1:
            raise ValueError(
                "a job needs exactly one of java, fetch, requests, spin, memory and reads"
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
            if tenant.after and any(job.spin for job in earlier[tenant.after].jobs):
                raise ValueError(f"{tenant.name}: {tenant.after} spins to the end; remove after")
            if any(job.spin for job in tenant.jobs[:-1]):
                raise ValueError(f"{tenant.name}: spin lasts to the end, so put it last")
            if len({(j.reads.size, j.reads.disk_speed) for j in tenant.jobs if j.reads}) > 1:
                raise ValueError(f"{tenant.name}: give its reads jobs one size and disk_speed")
            in_guest = (bool(job.memory or job.reads) for job in tenant.jobs)
            if {tenant.guest_size is not None, *in_guest} != {self.guests}:
                raise ValueError(
                    f"{tenant.name}: give all tenants a guest_size and memory or reads jobs,"
                    " or none"
                )
            earlier[tenant.name] = tenant
        if all(job.spin for job in self.jobs):
            raise ValueError("nothing is measured; add a job other than spin")
        if self.guests == bool(self.pool.cpu) or (self.guests and self.pool.net):
            raise ValueError("pool: containers need cpu, and guests take memory alone")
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


@dataclass(frozen=True)
class Contender:
    """A policy and the config that goes with it, as in `captain:target=0.02 guard.enable=false`."""

    label: str
    policy: str
    settings: dict[str, Any]  # by dotted key
    service_class: str | None = None  # for all tenants, in place of their own

    @property
    def managed(self) -> bool:
        return self.policy not in _WITHOUT_EVRM


def policy_name(label: str) -> str:
    """A contender's policy, without its arguments and settings."""
    return label.split()[0].partition(":")[0]


def parse_contender(
    text: str, scenario: Scenario | MixScenario, model: Path | None = None
) -> Contender:
    policy, *words = text.split() or [""]
    if policy in _WITHOUT_EVRM:
        if policy not in scenario.baselines:
            raise EvrmError(f"this scenario has no {policy}; use {' or '.join(scenario.baselines)}")
        if words:
            raise EvrmError(f"{policy} runs without EVRM; remove {words[0]}")
        return Contender(policy, policy, {})
    make_policy(policy, model)
    settings, nested, service_class = {}, dict[str, Any](), None
    for word in (*scenario.settings, *words):
        key, equals, value = word.partition("=")
        if key == "class" and value in CLASSES:
            service_class = value
            continue
        if not (equals and key.startswith(_SETTINGS) and key.count(".") <= 1):
            raise EvrmError(
                f"{word!r} is not a setting for a benchmark; write KEY=VALUE with class, objective,"
                " interval, refinement.*, guard.* or docker.cpu_writes"
            )
        section, _, name = key.rpartition(".")
        table = nested.setdefault(section, {}) if section else nested
        if not isinstance(table, dict):
            raise EvrmError(f"{section} is not a table of settings; remove {word}")
        table[name] = settings[key] = _value(value)
    try:
        Config.model_validate(nested)
    except ValidationError as error:
        raise EvrmError(f"policy {policy}: {describe(error, Config)}") from None
    return Contender(" ".join([policy, *words]), policy, settings, service_class)


def _value(text: str) -> bool | float | str:
    try:
        value = tomllib.loads(f"v = {text}")["v"]
    except ValueError:
        return text
    return value if isinstance(value, bool | int | float | str) else text


def shipped() -> dict[str, Path]:
    here = Path(__file__).resolve().parent
    folder = here / "scenarios"  # in a wheel
    if not folder.is_dir():
        folder = here.parents[1] / "configs" / "scenarios"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def load_scenario(name: str) -> tuple[str, Scenario | MixScenario]:
    """A shipped scenario by its name, or a file."""
    path = shipped().get(name, Path(name))
    if not os.access(path, os.F_OK):  # `exists` raises for a closed folder or a long name
        raise EvrmError(
            f"there is no scenario {name!r}; name a file, or one of {', '.join(shipped())}"
        )
    data = read_toml(path, "the scenario's name")
    kind = MixScenario if "mixes" in data else Scenario
    try:
        return path.stem, kind.model_validate(data)
    except ValidationError as error:
        raise EvrmError(f"{path}: {describe(error, kind)}") from None
