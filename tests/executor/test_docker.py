"""What the Docker backend does with engines and containers that the lab cannot provide."""

import contextlib
import math
from unittest import mock

import pytest

from evrm.config.docker import DockerConfig
from evrm.core.contracts import Entry, Instance, Target
from evrm.core.errors import EngineError
from evrm.core.resources import CPU, MEMORY, MIB
from evrm.daemon.journal import Journal
from evrm.daemon.ledger import Ledger
from evrm.executor.docker import shares
from evrm.executor.docker.executor import DockerExecutor
from evrm.monitor.docker import DockerMonitor

SETTINGS = {"cpu": [0, -1, 0], "weight": 1024, "memory": [0, 0]}
HOST_CONFIG = {"CpuQuota": 0, "CpuPeriod": 0, "Memory": 0, "MemorySwap": 0}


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
        "HostConfig": dict(HOST_CONFIG),
        "State": {"Running": True, "Restarting": False, "Paused": False, "Pid": 0}
        | {"StartedAt": "2026-01-01T00:00:00.123456789Z"},
    }
    for module in ("monitor.docker", "executor.docker.executor"):
        monkeypatch.setattr(f"evrm.{module}.connect", lambda url: client)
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


def test_a_change_of_swap_alone_is_told_from_any_raise_that_may_have_landed(engine, tmp_path):
    """The daemon died after it had journalled a second raise, and before it wrote that."""
    executor = DockerExecutor(DockerConfig())
    ours = {"memory": [[104 * MIB, 168 * MIB], [128 * MIB, 192 * MIB]]}
    engine.inspect_container.return_value["HostConfig"] |= {"Memory": 104 * MIB, "MemorySwap": -1}
    with contextlib.closing(Journal(tmp_path)) as journal:
        journal.put(Entry("docker", "", "c", "c", {"memory": [64 * MIB, 128 * MIB]}, ours))
        view = Ledger("docker", executor, journal, "c", "c").refresh()
    assert view.original["memory"] == [64 * MIB, -1]


def test_a_container_without_a_memory_limit_is_not_given_one(engine):
    assert plan(MEMORY, math.inf) == plan(MEMORY, 100 * MIB) == {}


def test_no_ceiling_writes_no_quota_and_takes_ours_away(engine):
    assert plan(CPU, math.inf) == {}
    target, now = Target({CPU: 1.0}, {CPU: math.inf}), SETTINGS | {"cpu": [0, 50_000, 0]}
    executor = DockerExecutor(DockerConfig())
    assert executor.plan(Instance("c", "c"), target, SETTINGS, now) == {"cpu": [0, -1, 0]}


def test_the_owners_own_quota_is_written_as_they_spelled_it(engine):
    assert plan(CPU, 0.123456789, cpu=[123_456_789, -1, 0]) == {}
    assert plan(CPU, 8, cpu=[0, 800_000, 0]) == {}


def test_the_curve_is_the_runtimes():
    weights = [shares.curved(count) for count in (2, 1024, 2048, 6144, 16_384, 98_304, 262_144)]
    assert weights == [1, 100, 174, 421, 942, 4276, 10_000]


@pytest.mark.parametrize(
    ("name", "version", "convert"),
    [
        ("runc", "1.1.5+ds1", shares.linear),
        ("runc", "1.3.3", shares.curved),
        ("nvidia", "1.1.12", shares.linear),
        ("OCI Runtime (crun)", "crun version 1.21\ncommit: 10269840aa07", shares.linear),
        ("OCI Runtime (crun)", "crun version 1.24\nspec: 1.0.0", shares.curved),
    ],
)
@pytest.mark.parametrize("multiple", [0.1, 2, 16])
def test_without_the_cgroup_shares_give_the_weight_that_was_meant(
    engine, name, version, convert, multiple
):
    engine.info.return_value["DefaultRuntime"] = name
    engine.version.return_value["Components"] = [
        {"Name": "containerd", "Version": "1.0.0"},
        {"Name": name, "Version": version},
    ]
    executor = DockerExecutor(DockerConfig())
    original = executor.read("c", {})
    assert convert(original["weight"]) == 100
    target = Target({CPU: 1.0}, {CPU: math.inf}, weight=multiple)
    changes = executor.plan(Instance("c", "c"), target, original, original)
    assert convert(changes["weight"]) == 100 * multiple
    assert executor.limits(original | changes).weight == multiple


def sent(changes):
    with mock.patch("evrm.executor.docker.executor.Updates") as updates:
        DockerExecutor(DockerConfig()).write("c", changes)
    return updates.return_value.post.call_args.args[1]


def test_memory_and_swap_go_with_every_update(engine):
    engine.inspect_container.return_value["HostConfig"] |= {"Memory": MIB, "MemorySwap": MIB}
    assert sent({"cpu": [10**9, -1, 0]}) == {"NanoCpus": 10**9, "Memory": MIB, "MemorySwap": MIB}


def test_podman_gets_a_quota_a_period_and_its_restart_policy(engine, monkeypatch):
    policy = {"Name": "on-failure", "MaximumRetryCount": 3}
    stored = {"NanoCpus": 2 * 10**8, "CpuQuota": 20_000, "CpuPeriod": 100_000}
    engine.inspect_container.return_value["HostConfig"] |= stored | {"RestartPolicy": policy}
    monkeypatch.setattr("evrm.executor.docker.executor.engine_name", lambda url: "Podman")
    body = sent(plan(CPU, 1.5, **DockerExecutor(DockerConfig()).read("c", {})))
    assert body == {"CpuQuota": 150_000, "CpuPeriod": 100_000, "RestartPolicy": policy}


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
