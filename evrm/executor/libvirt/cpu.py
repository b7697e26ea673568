"""A guest's CPU quota, weight and pinning."""

import contextlib
import math

import libvirt

from evrm.core.contracts import Settings, Target
from evrm.core.resources import CPU
from evrm.executor import scheduler
from evrm.platform.libvirt.link import LIVE, Domain

QUOTA, WEIGHT = "global_quota", "cpu_shares"
# The owner's quotas for parts of a guest. They would cap it below its ceiling, so they are lifted.
_PART_QUOTAS = ("vcpu_quota", "emulator_quota", "iothread_quota")
_PERIODS = ("global_period", "vcpu_period")
PIN = "pin:"
_EMULATOR_PIN = f"{PIN}emulator"

_MOST_WEIGHT = 262_144
_NO_QUOTA = -1
_UNLIMITED_US = 2**44 - 1  # how libvirt shows "max" on cgroup v2


def read(domain: Domain, iothreads: int) -> Settings:
    """No knobs if libvirt has no cgroup for the guest."""
    try:
        found = domain.schedulerParametersFlags(LIVE)
    except libvirt.libvirtError as error:
        lacking = (libvirt.VIR_ERR_OPERATION_INVALID, libvirt.VIR_ERR_OPERATION_UNSUPPORTED)
        if error.get_error_code() not in lacking:
            raise
        return {}
    if QUOTA not in found:
        return {}
    if not iothreads:
        found.pop("iothread_quota", None)  # libvirt shows the whole guest's quota under this name
    settings = {knob: found[knob] for knob in (WEIGHT, *_PERIODS)}
    for knob in filter(found.__contains__, (QUOTA, *_PART_QUOTAS)):
        settings[knob] = found[knob] if 0 < found[knob] < _UNLIMITED_US else _NO_QUOTA
    with contextlib.suppress(libvirt.libvirtError):
        pins = {f"{PIN}{vcpu}": mask for vcpu, mask in enumerate(domain.vcpuPinInfo(LIVE))}
        for knob, mask in (pins | {_EMULATOR_PIN: domain.emulatorPinInfo(LIVE)}).items():
            settings[knob] = [cpu for cpu, allowed in enumerate(mask) if allowed]
    return settings


def cores(settings: Settings, vcpus: int) -> float:
    """The cap that the quotas amount to. A vCPU quota holds for each vCPU."""
    caps = [
        count * settings[quota] / settings[period]
        for quota, period, count in zip((QUOTA, "vcpu_quota"), _PERIODS, (1, vcpus), strict=True)
        if settings.get(quota, _NO_QUOTA) > 0
    ]
    return min(caps, default=math.inf)


def relative_weight(settings: Settings, cgroup_v2: bool) -> float:
    return scheduler.relative_weight(settings[WEIGHT], cgroup_v2) if WEIGHT in settings else 1.0


def weight_on(weight: int, cgroup_v2: bool) -> int:
    """What a weight from a host with the other cgroup version comes to on this one."""
    if cgroup_v2:
        return min(max(round(weight * 100 / 1024), 1), 10_000)
    return min(round(weight * 1024 / 100), _MOST_WEIGHT)


def can_be_set(knob: str, value: int) -> bool:
    """Whether we could have written this weight or quota, or have found it."""
    if knob == WEIGHT:
        return 1 <= value <= _MOST_WEIGHT
    return knob in (QUOTA, *_PART_QUOTAS) and (value == _NO_QUOTA or 1000 <= value < _UNLIMITED_US)


def pinned_count(settings: Settings) -> float:
    """How many of the host's CPUs its vCPUs may run on."""
    pins = (v for knob, v in settings.items() if knob.startswith(PIN) and knob != _EMULATOR_PIN)
    return len(set().union(*pins)) or math.inf


def plan(target: Target, original: Settings, now: Settings, cgroup_v2: bool) -> Settings:
    if QUOTA not in now:
        return {}
    wanted: Settings = {knob: _NO_QUOTA for knob in _PART_QUOTAS if knob in now}
    ceiling_cores = target.ceiling[CPU]
    wanted[QUOTA] = (
        scheduler.quota_us(ceiling_cores, now["global_period"])
        if ceiling_cores < math.inf
        else _NO_QUOTA
    )
    wanted[WEIGHT] = scheduler.weight(target.weight, original[WEIGHT], now[WEIGHT], cgroup_v2)
    for knob in (knob for knob in now if knob.startswith(PIN)):
        # The owner's own pinning is only ever narrowed.
        owners = (now | original)[knob]
        wanted[knob] = [cpu for cpu in owners if cpu in (target.cpus or ())] or owners
    return wanted


def write(domain: Domain, changes: Settings) -> None:
    def put(*knobs: str) -> None:
        if values := {knob: changes[knob] for knob in knobs if knob in changes}:
            domain.setSchedulerParametersFlags(values, LIVE)

    # cgroup v1 refuses a part's quota above the whole's, whichever of the two is written.
    lifted = [knob for knob in _PART_QUOTAS if changes.get(knob) == _NO_QUOTA]
    put(*lifted)
    put(QUOTA, WEIGHT)
    put(*(knob for knob in _PART_QUOTAS if knob not in lifted))
    for knob, cpus in changes.items():
        if knob.startswith(PIN):
            mask = tuple(cpu in cpus for cpu in range(max(cpus) + 1))
            if knob == _EMULATOR_PIN:
                domain.pinEmulator(mask, LIVE)
            else:
                domain.pinVcpuFlags(int(knob.removeprefix(PIN)), mask, LIVE)
