"""What the tests of the daemon on Docker share."""

import time

from tests.lab.base import IN_GUEST, wait_for
from tests.lab.daemon import Daemon
from tests.lab.workloads import go

# The modern host is emulated, and about ten times slower.
PATIENCE_S = 90 if IN_GUEST else 15
NO_STARTUP = '[refinement]\nstartup = "0s"\n'


def start(lab, directory, *arguments, config=NO_STARTUP, wrapper=(), env=None, **options):
    arguments = ("--backend", "docker", *arguments)
    prefix = [*lab.namespace.prefix, *wrapper]
    env = lab.env | (env or {})
    return Daemon(directory, *arguments, prefix=prefix, env=env, config=config, **options)


def until(predicate, what, timeout_s=PATIENCE_S):
    return wait_for(predicate, timeout_s, what)


def cores_used(lab, containers, seconds=1.0):
    """Each container's use over one common window."""
    began, before = time.monotonic(), [lab.cpu_seconds(c) for c in containers]
    time.sleep(seconds)
    used = [lab.cpu_seconds(c) - earlier for c, earlier in zip(containers, before, strict=True)]
    return [each / (time.monotonic() - began) for each in used]


def until_cores(lab, containers, accept, timeout_s=PATIENCE_S):
    seen = []

    def accepted():
        seen.append([round(cores, 3) for cores in cores_used(lab, containers)])
        return accept(*seen[-1])

    until(accepted, lambda: f"the expected CPU use; saw {seen}", timeout_s)
    return seen[-1]


def fill(lab, container, timeout_s=4 * PATIENCE_S):
    """Set a filler going. Returns the seconds that it took, or None if it was killed."""
    until(lambda: b"ready" in container.logs(), "the filler to start")
    fills, kills = container.logs().count(b"full"), lab.oom_kills(container)
    go(container)
    wait_for(
        lambda: container.logs().count(b"full") > fills or lab.oom_kills(container) > kills,
        timeout_s,
        "the filler to finish",
        interval_s=0.25,
    )
    return None if lab.oom_kills(container) > kills else float(container.logs().split()[-1])


def traffic_control(lab):
    """Every qdisc and device in the lab's namespace."""
    qdiscs = lab.namespace.run(["tc", "qdisc", "show"]).stdout
    links = lab.namespace.run(["ip", "-br", "link"]).stdout
    return sorted(qdiscs.splitlines()), sorted(line.split()[0] for line in links.splitlines())


def assert_agent_decides(daemon):
    status = daemon.cli_status()
    assert status["instances"]
    assert {instance["policy"] for instance in status["instances"]} == {"ddpg"}
    assert "the rule decides" not in daemon.log
