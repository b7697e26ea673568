"""The pods of one Kubernetes node."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from evrm.backends.spec import Size, Spec, require
from evrm.core.contracts import Capabilities, Executor, Monitor

if TYPE_CHECKING:
    from evrm.config.schema import Config


def _found(config: "Config") -> bool:
    # A kubeconfig alone is common on workstations; only a node agent has a node's name.
    cluster = config.kubernetes.url or os.environ.get("KUBERNETES_SERVICE_HOST")
    return bool(cluster and os.environ.get("NODE_NAME"))


def _open_executor(config: "Config") -> Executor:
    require("kubernetes", extra="k8s")
    from evrm.executor.kubernetes.executor import KubernetesExecutor

    return KubernetesExecutor(config.kubernetes)


def _open_monitor(config: "Config", executor: Executor) -> Monitor:
    from evrm.executor.kubernetes.executor import KubernetesExecutor
    from evrm.monitor.kubernetes import KubernetesMonitor

    assert isinstance(executor, KubernetesExecutor)
    return KubernetesMonitor(executor.node)


def _resources_blocks(sizes: Sequence[Size]) -> str:
    documents = []
    for size in sizes:
        # The request is its weight, and with that it needs no CPU limit.
        lines = [f"# {size.name}", "resources:"]
        lines.append(f"  requests: {{cpu: {max(round(size.usual_cores * 20) * 50, 100)}m}}")
        lines += [f"  limits: {{memory: {size.memory_mib}Mi}}"] if size.memory_mib else []
        documents.append("\n".join(lines))
    return "\n---\n".join(documents)


SPEC = Spec(
    name="kubernetes",
    can=Capabilities(
        pinning=False, requests=True, own_journal=True, restores_at_once=16, processes=True
    ),
    found=_found,
    open_executor=_open_executor,
    open_monitor=_open_monitor,
    opt_in="annotate it with evrm.enable=true",
    limits_title="Kubernetes",
    write_limits=_resources_blocks,
)
