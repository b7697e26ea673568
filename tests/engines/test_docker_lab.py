"""The lab's own readers must be right, since every other engine test trusts them."""

import pytest

from tests.lab.base import IN_GUEST, wait_for
from tests.lab.docker import Limits

pytestmark = pytest.mark.engine
MIB = 2**20


def test_limits_are_read_from_the_kernel(docker_lab):
    assert docker_lab.cgroup_version == 2 or not IN_GUEST
    container = docker_lab.run(
        "limited",
        nano_cpus=400_000_000,
        cpu_shares=2,
        mem_limit="64m",
        memswap_limit="96m",
        mem_reservation="16m",
    )
    lowest_weight = {1: 2, 2: 1}[docker_lab.cgroup_version]
    limits = docker_lab.limits(container)
    # Recent kernels accept a soft limit on cgroup v1 and ignore it.
    assert limits.reservation_bytes in {1: (0, 16 * MIB), 2: (16 * MIB,)}[docker_lab.cgroup_version]
    assert limits == Limits(
        40_000, 100_000, lowest_weight, 64 * MIB, 32 * MIB, limits.reservation_bytes
    )
    free = docker_lab.limits(docker_lab.run("free"))
    assert (free.cores, free.memory_bytes, free.reservation_bytes) == (None, None, 0)


def test_cpu_time_and_oom_kills_are_counted(docker_lab):
    container = docker_lab.run("tight", mem_limit="32m", memswap_limit="32m", host_programs=True)
    assert docker_lab.oom_kills(container) == 0
    container.exec_run(["/usr/bin/python3", "-c", "b'x' * 2**27"])
    assert docker_lab.oom_kills(container) >= 1

    before = docker_lab.cpu_seconds(container)
    container.exec_run(["sh", "-c", "ulimit -t 30; while :; do :; done"], detach=True)
    wait_for(lambda: docker_lab.cpu_seconds(container) > before + 0.2, 30, "CPU time")


def test_containers_outlive_an_engine_restart(docker_lab):
    container = docker_lab.run("steady")
    pid = docker_lab.pid(container)
    docker_lab.restart()
    assert docker_lab.pid(container) == pid
    assert container.exec_run(["ping", "-c1", docker_lab.gateway]).exit_code == 0
