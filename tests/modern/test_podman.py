"""Finding a real Podman, and following its containers and pods."""

import contextlib

from evrm import backends
from evrm.config.docker import DockerConfig
from evrm.config.schema import Config
from evrm.core.resources import CPU, MEMORY, NET_IN
from evrm.monitor.docker import DockerMonitor
from tests.lab.base import run, wait_for
from tests.lab.docker import IMAGE
from tests.lab.modern_inside import engine, systemctl


def podman(*arguments):
    return run(["podman", *arguments], timeout=240)


def test_podman_is_found_and_followed(monkeypatch, tmp_path):
    lab = engine("podman")
    monkeypatch.setattr(backends.docker, "_DOCKER_SOCKET", tmp_path / "absent")
    with contextlib.ExitStack() as stack:
        monitor = stack.enter_context(
            contextlib.closing(backends.docker.SPEC.open(Config()))
        ).monitor

        def find(name):
            return next((i for i in monitor.instances() if i.name == name), None)

        def until(predicate, what):
            return wait_for(predicate, 60, what, 0.2)

        podman("pod", "create", "--name=pod", "--infra=false")
        stack.callback(podman, "pod", "rm", "--force", "--time=0", "pod")
        options = ("--pod=pod", "--name=web", "--network=none", "--cpus=0.5", "--memory=64m")
        podman("run", "--detach", *options, IMAGE, "sleep", "3600")
        web = until(lambda: find("web"), "the start")
        assert (web.notes, web.refusals.keys() & {CPU, MEMORY, NET_IN}) == ((), {NET_IN})
        sample = monitor.sample(web)
        assert sample.cpu_s > 0
        assert 0 < sample.memory_bytes < 64 * 2**20

        container = lab.client.containers.get("web")
        container.update(cpu_quota=70_000)
        until(lambda: find("web").revision != web.revision, "the update")
        container.pause()
        until(lambda: find("web").on_hold, "the pause")
        container.unpause()
        until(lambda: not find("web").on_hold, "the end of the pause")
        container.rename("site")
        until(lambda: find("site"), "the new name")
        container.kill()
        until(lambda: not find("site"), "the end")
        assert monitor.fault is None


def test_a_container_that_is_alone_in_its_service_is_told_that_weights_do_nothing():
    with contextlib.ExitStack() as stack:
        monitor = DockerMonitor(DockerConfig(url=engine("podman").url))
        stack.callback(monitor.close)
        # As Quadlet starts one.
        command = ["podman", "run", "--rm", "--cgroups=split", "--network=none", "--stop-timeout=0"]
        service = ["systemd-run", "--collect", "--unit=split", "--property=Delegate=yes"]
        run([*service, "--property=KillMode=mixed", *command, "--init", IMAGE, "sleep", "3600"])
        stack.callback(systemctl, "stop", "split")
        (found,) = wait_for(monitor.instances, 90, "the start", 0.2)
        assert monitor.cgroup_folders(found)[""].parent.name == "split.service"
        assert monitor.sample(found).cpu_s > 0
        assert "its CPU weight has no effect" in found.notes[0]
