"""What the Docker backend does with engines and containers that the lab cannot provide."""

import math
from unittest import mock

import pytest

from evrm.backend import Instance, Target
from evrm.config.docker import DockerConfig
from evrm.errors import EngineError
from evrm.executor.docker import DockerExecutor
from evrm.monitor.docker import DockerMonitor
from evrm.resources import CPU, MEMORY, MIB

SETTINGS = {"cpu": [0, -1, 0], "weight": 1024, "memory": [0, 0]}


@pytest.fixture
def engine(monkeypatch):
    client = mock.MagicMock()
    client.info.return_value = {"NCPU": 4, "CgroupVersion": "2"}
    client.version.return_value = {"Components": [{"Name": "runc", "Version": "1.3.3"}]}
    client.containers.return_value = [{"Id": "c"}]
    client.inspect_container.return_value = {
        "Id": "c",
        "Name": "/c",
        "Config": {},
        "HostConfig": {},
        "State": {"Running": True, "Restarting": False, "Paused": False, "Pid": 0}
        | {"StartedAt": "2026-01-01T00:00:00.123456789Z"},
    }
    for module in ("executor", "monitor"):
        monkeypatch.setattr(f"evrm.{module}.docker.connect", lambda url: client)
    return client


def plan(resource, ceiling, **settings):
    target, now = Target({resource: 0.0}, {resource: ceiling}), SETTINGS | settings
    return DockerExecutor(DockerConfig()).plan(Instance("c", "c"), target, now, now)


def test_amounts_are_clamped_to_what_docker_takes(engine):
    assert plan(CPU, 64, cpu=[10**9, -1, 0]) == {"cpu": [4 * 10**9, -1, 0]}
    assert plan(CPU, 0.001, cpu=[0, 5000, 20_000]) == {"cpu": [0, 1000, 20_000]}
    assert plan(MEMORY, 1, memory=[64 * MIB, 64 * MIB]) == {"memory": [6 * MIB, 6 * MIB]}


@pytest.mark.parametrize(("swap", "after"), [(96 * MIB, 132 * MIB), (-1, -1)])
def test_the_owners_swap_allowance_is_kept(engine, swap, after):
    assert plan(MEMORY, 100 * MIB, memory=[64 * MIB, swap]) == {"memory": [100 * MIB, after]}


def test_a_container_without_a_memory_limit_is_not_given_one(engine):
    assert plan(MEMORY, math.inf) == plan(MEMORY, 100 * MIB) == {}


@pytest.mark.parametrize(("runc", "shares"), [("1.1.5+ds1", 2598), ("1.3.3", 1024)])
def test_the_default_weight_is_100_on_v2_with_any_runc(engine, runc, shares):
    engine.version.return_value["Components"][0]["Version"] = runc
    assert plan(CPU, 1, weight=2)["weight"] == shares


def test_a_dropped_setting_is_a_fault(engine):
    engine._result.return_value = {"Warnings": ["No CPU shares here. Shares discarded."]}
    with pytest.raises(EngineError, match="dropped a setting"):
        DockerExecutor(DockerConfig()).write("c", {"weight": 2})


def refusals(**config):
    monitor = DockerMonitor(DockerConfig(**config))
    (instance,) = monitor.instances()
    monitor.close()
    return instance.refusals


def test_a_gpu_container_is_left_alone_unless_allowed(engine):
    engine.inspect_container.return_value["HostConfig"]["DeviceRequests"] = [{"Count": 1}]
    assert "GPU" in refusals()[CPU]
    assert CPU not in refusals(update_gpu_containers=True)


def test_a_rootless_engine_without_the_cpu_controller_manages_memory_alone(engine):
    engine.info.return_value["CpuCfsQuota"] = False
    assert "no cpu controller" in refusals()[CPU]
    assert MEMORY not in refusals()
