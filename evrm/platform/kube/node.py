"""This node as the cluster sees it: one connection and one watch, for monitor and executor."""

import os
import re
import socket
import threading
from collections.abc import Mapping
from typing import ClassVar
from urllib.parse import quote

from evrm.config.kubernetes import KubernetesConfig
from evrm.core.errors import EngineError
from evrm.core.resources import MEMORY, Resource
from evrm.core.units import printable
from evrm.platform.kube.api import Api, ApiError, Json
from evrm.platform.kube.cgroups import Gauge
from evrm.platform.kube.knobs import LIMIT, REQUEST, Values
from evrm.platform.kube.namespaces import Rules
from evrm.platform.kube.pods import Container, Pod
from evrm.platform.kube.store import ConfigMapStore
from evrm.platform.kube.survey import Survey
from evrm.platform.kube.watch import PodWatch

LOWER_REQUESTS = "evrm.lower-requests"
_LOWERS_MEMORY_LIMITS = (1, 34)


class Node:
    _open: ClassVar[dict[KubernetesConfig, "Node"]] = {}
    _opening = threading.Lock()

    @classmethod
    def shared(cls, config: KubernetesConfig) -> "Node":
        """The process's connection for this config. Call `release` once for each call of this."""
        with cls._opening:
            if config not in cls._open:
                cls._open[config] = cls(config, Api(config.url))
            cls._open[config]._users += 1
            return cls._open[config]

    def __init__(self, config: KubernetesConfig, api: Api) -> None:
        self.config = config
        self.api = api
        self.name = os.environ.get("NODE_NAME") or socket.gethostname().lower()
        self.namespace = config.namespace or os.environ.get("POD_NAMESPACE") or "evrm-system"
        self.gauges: dict[str, Gauge] = {}  # by container id; the monitor fills it
        self.unresizable: Mapping[str, str] = {}  # by pod UID, with the kubelet's reason
        self._users = 0
        try:
            node = self._check_cluster()
            self.watch = PodWatch(api, self.name)
            try:
                self.store = ConfigMapStore(api, self.namespace, node, config.url or "", self._ours)
            except BaseException:
                self.watch.close()
                raise
        except ApiError as error:
            raise EngineError(
                f"the Kubernetes API server refused EVRM: {error}; check its credentials, and give"
                " it the rights in deploy/kubernetes/rbac.yaml"
            ) from None
        self.survey = Survey(api, self.watch, node, config.recheck)

    def _check_cluster(self) -> Json:
        server = self.api.get("/version").get("gitVersion", "")
        offered = self.api.get("/api/v1").get("resources", [])
        if not any(resource["name"] == "pods/resize" for resource in offered):
            raise EngineError(
                f"this cluster ({printable(server)}) cannot resize pods in place;"
                " EVRM needs Kubernetes 1.33 or later"
            )
        node = self.api.find(f"/api/v1/nodes/{quote(self.name, safe='')}")
        if node is None:
            raise EngineError(
                f"the cluster has no node {self.name!r}; set NODE_NAME to this machine's name in"
                " `kubectl get nodes`"
            )
        kubelet = node["status"]["nodeInfo"]["kubeletVersion"]
        # Where a memory limit cannot come down again, a raise could never be restored.
        self.memory_limits_fixed = min(map(_release, (server, kubelet))) < _LOWERS_MEMORY_LIMITS
        return node

    def find(self, id: str) -> tuple[Pod, Container] | None:
        uid, _, name = id.partition("/")
        pod = self.watch.pods.get(uid)
        return (pod, pod.containers[name]) if pod and name in pod.containers else None

    def _ours(self, id: str) -> Values:
        found = self.find(id)
        return {knob: found[1].values[knob] for knob in found[1].ours} if found else {}

    def owners_values(self, container: Container) -> Values:
        original = self.store.original(container.id)
        return container.values | {k: original[k] for k in container.ours & original.keys()}

    def room(self) -> dict[Resource, int]:
        """What the kubelet could still grant, in knob units."""
        pods = [pod for pod in self.watch.pods.values() if not pod.ended]
        return {
            resource: size - sum(pod.requests[resource] for pod in pods)
            for resource, size in self.survey.allocatable.items()
        }

    def other_agent(self) -> str | None:
        """The DaemonSet's pod on this node, if it runs and is not this process."""
        for pod in self.watch.pods.values():
            # Only in our own namespace, or any tenant could switch EVRM off with a label.
            ours = pod.is_agent and pod.namespace == self.namespace and not pod.deleting
            running = any(container.runtime_id for container in pod.containers.values())
            if ours and running and pod.name != os.environ.get("POD_NAME"):
                return pod.name
        return None

    def rules(self, pod: Pod) -> Rules:
        return self.survey.rules.get(pod.namespace) or Rules()

    def may_lower_requests(self, pod: Pod, container: Container) -> bool:
        said = pod.annotations.get(LOWER_REQUESTS, "")
        said = pod.annotations.get(f"{container.name}/{LOWER_REQUESTS}", said).strip().lower()
        if self.config.lower_requests == "never":
            return False
        return said == "true" if said else self.config.lower_requests == "all"

    def refusals(self, pod: Pod, container: Container) -> dict[Resource, str]:
        """Why each of CPU and memory is left alone, where it is."""
        whole = pod.refusal or self.unresizable.get(pod.uid)
        if not container.lasting:
            whole = "init and ephemeral containers cannot be resized"
        elif container.runtime_id and container.applied is None and container.values:
            whole = whole or "the node cannot resize pods in place; it needs Kubernetes 1.33"
        if whole:
            return dict.fromkeys(REQUEST, whole)
        reasons = {}
        for resource in REQUEST:
            name = resource
            if not container.values.keys() & {REQUEST[resource], LIMIT[resource]}:
                reasons[resource] = f"it has no {name} request, and one could not be removed again"
            elif resource in container.restarts_on:
                reasons[resource] = f"its resizePolicy would restart it on a change of {name}"
            elif resource == MEMORY and self.memory_limits_fixed and pod.qos == "Guaranteed":
                reasons[resource] = "a memory limit cannot be lowered again before Kubernetes 1.34"
        for controller in pod.controllers:
            reasons |= self.rules(pod).autoscaled.get(controller, {})
        return reasons

    def release(self) -> None:
        with self._opening:
            self._users -= 1
            if self._users == 0:
                del self._open[self.config]
                self.survey.close()
                self.watch.close()
                self.api.close()


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
