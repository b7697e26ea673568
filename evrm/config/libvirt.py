"""The [libvirt] section."""

from evrm.config.base import BackendSection, Bytes, Cores, Seconds
from evrm.core.resources import GIB, MIB


class LibvirtConfig(BackendSection):
    VARIABLE = "LIBVIRT_DEFAULT_URI"

    url: str | None = None
    min_cpu: Cores = 0.05  # a guest's kernel needs some CPU to move its balloon and report
    min_memory: Bytes = 256 * MIB  # no balloon goes below this
    min_memory_windows: Bytes = 2 * GIB  # nor a Windows guest's below this
    host_reserve: Bytes = 256 * MIB  # what a restore leaves free on the host
    scale_vcpus: bool = False  # make the vCPU count follow the CPU share
    vcpu_hold: Seconds = 30.0  # a vCPU is taken away once it has been spare for this long
