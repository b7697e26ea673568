"""Changes pods through the `resize` subresource, and in no other way."""

import logging
import math
import os
import threading
import time
from dataclasses import dataclass, replace

from evrm.config.kubernetes import KubernetesConfig
from evrm.core.contracts import Executor, Instance, Limits, Settings, Target
from evrm.core.errors import DeferredError, EngineError, RefusedError
from evrm.core.resources import CPU, MEMORY, Resource
from evrm.executor.kubernetes.budget import Budget
from evrm.executor.kubernetes.events import Events
from evrm.executor.kubernetes.resize import Resizer
from evrm.executor.kubernetes.rollout import successor_expected
from evrm.executor.kubernetes.sizing import ALWAYS, CROWDED_S, Situation, Sizer, homeward
from evrm.platform.kube.cgroups import CgroupFinder, resident_bytes
from evrm.platform.kube.knobs import LIMIT, REQUEST, RESOURCE_OF, Values, shown, title
from evrm.platform.kube.node import Node
from evrm.platform.kube.pods import Container, Pod, Progress

log = logging.getLogger(__name__)

_PATIENCE_S = 30.0  # with a resize of ours that has neither taken effect nor been turned down
_UNDO_AGAIN_S = 300.0
_RESTORE_WAIT_S = 15.0  # for a busy API server


@dataclass
class _Track:
    """What is remembered about one container between calls."""

    sizer: Sizer
    urgency: float = 0.0  # of the last plan
    unsettled_since_s: float = math.inf
    undo_after_s: float = 0.0


class KubernetesExecutor(Executor):
    def __init__(self, config: KubernetesConfig) -> None:
        self._node = node = Node.shared(config)
        self.endpoint = config.url or ""
        self.store = node.store
        self._resizer = Resizer(node)
        self._budget = Budget(config.writes_per_minute, config.write_burst)
        self._events = Events(node.api, node.name, config.events_per_minute)
        self._tracks: dict[str, _Track] = {}
        self._planning = threading.Lock()  # the loop plans, and so does the worker that writes
        self._crowded_until_s: dict[Resource, float] = {}
        self._room: tuple[object, dict[Resource, int]] = None, {}
        self._closed = False
        try:
            self._check_rights()
        except EngineError:
            node.release()
            raise

    def _check_rights(self) -> None:
        asked = {"verb": "patch", "resource": "pods", "subresource": "resize"}
        review = self._node.api.post(
            "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews",
            {"spec": {"resourceAttributes": asked}},
        )
        if not review["status"]["allowed"]:
            raise EngineError(
                "EVRM may not patch pods/resize; give it the rights in deploy/kubernetes/rbac.yaml"
            )

    def read(self, id: str, expected: Settings) -> Settings:
        return dict(self._resizer.locate(id)[1].values)

    def limits(self, settings: Settings) -> Limits:
        return Limits(
            cpu_cores=settings.get(LIMIT[CPU], math.inf) / 1000,
            memory_bytes=settings.get(LIMIT[MEMORY], math.inf),
            reservation_bytes=settings.get(REQUEST[MEMORY], 0),
        )

    def plan(
        self, instance: Instance, target: Target, original: Settings, now: Settings
    ) -> Settings:
        found = self._node.find(instance.id)
        if not found or not self._node.survey.covers(found[0]) or found[1].values != now:
            return {}
        pod, container = found
        with self._planning:
            track, now_s = self._track(container), time.monotonic()
            changes, urgency = self._propose(track, pod, container, target, original, now_s)
            if pod.progress is Progress.DONE:
                track.unsettled_since_s = math.inf
            else:
                changes, urgency = self._withdrawal(track, pod, container, now_s), ALWAYS
        if not changes or self._node.api.pause_left_s or not self._budget.allows(urgency):
            return {}
        track.urgency = urgency
        return dict(changes)

    def _track(self, container: Container) -> _Track:
        if container.id not in self._tracks:
            self._tracks = {id: track for id, track in self._tracks.items() if self._node.find(id)}
            inherited = self._node.owners_values(container) != container.values
            sizer = Sizer(time.monotonic(), self._node.config.shrink_after, inherited)
            self._tracks[container.id] = _Track(sizer)
        return self._tracks[container.id]

    def _propose(
        self,
        track: _Track,
        pod: Pod,
        container: Container,
        target: Target,
        original: Values,
        now_s: float,
    ) -> tuple[Values, float]:
        situation, now = self._situation(pod, container), container.values
        if refused := self._node.refusals(pod, container):
            # An autoscaler that arrives late must find the owner's values, not ours.
            owners = {knob: v for knob, v in original.items() if RESOURCE_OF[knob] in refused}
            if now_s >= track.undo_after_s and (undo := homeward(owners, now, situation)[0]):
                return undo, 0.8
            shares = {r: share for r, share in target.share.items() if r not in refused}
            target = replace(target, share=shares)
        proposal = track.sizer.propose(target, original, now, situation, now_s)
        self._crowded_until_s |= dict.fromkeys(proposal.no_room, now_s + CROWDED_S)
        return proposal.changes, proposal.urgency

    def _withdrawal(self, track: _Track, pod: Pod, container: Container, now_s: float) -> Values:
        """For a resize of ours that outlived its write. Nothing is sent on top of a pending one."""
        track.unsettled_since_s = min(track.unsettled_since_s, now_s)
        hopeless = pod.progress in (Progress.INFEASIBLE, Progress.FAILED)
        if not hopeless and now_s - track.unsettled_since_s < _PATIENCE_S:
            return {}
        in_force = {knob: v for knob, v in container.lagging.items() if knob in container.ours}
        track.sizer.refused({knob: container.values[knob] for knob in in_force}, in_force, now_s)
        return in_force

    def _situation(self, pod: Pod, container: Container) -> Situation:
        node, now_s = self._node, time.monotonic()
        if self._room[0] != (sources := (node.watch.pods, node.survey.allocatable)):
            self._room = sources, node.room()
        situation = Situation(
            guaranteed=pod.qos == "Guaranteed",
            lower_requests=node.may_lower_requests(pod, container),
            ranges=node.rules(pod).ranges,
            room=self._room[1],
            crowded=frozenset(r for r in REQUEST if now_s < self._crowded_until_s.get(r, 0)),
            memory_limit_fixed=node.memory_limits_fixed,
        )
        if gauge := node.gauges.get(container.id):
            situation.throttle_ratio = gauge.throttle_ratio
            situation.resident_bytes = gauge.resident_bytes
            situation.usage = gauge.usage
        return situation

    def write(self, id: str, changes: Settings) -> None:
        if track := self._tracks.get(id):
            self._write_planned(id, changes, track)
        else:  # `way_back` has dropped it
            self._write_restore(id, changes)

    def _write_planned(self, id: str, changes: Values, track: _Track) -> None:
        pod, container = self._resizer.locate(id)
        if pod.progress is not Progress.DONE and not changes.items() <= container.lagging.items():
            raise DeferredError("another resize of the pod is under way")
        if not self._budget.take(track.urgency):
            raise DeferredError("the node's write budget is spent")
        try:
            self._resize(id, changes, "Resized")
        except RefusedError as error:
            named = {r for r in REQUEST if r in str(error).rpartition("forbidden")[2]}
            blamed = {k: v for k, v in changes.items() if RESOURCE_OF[k] in named} or changes
            with self._planning:
                track.sizer.refused(blamed, container.values, time.monotonic())
            track.undo_after_s = time.monotonic() + _UNDO_AGAIN_S
            raise

    def _write_restore(self, id: str, changes: Values) -> None:
        """A restore is not charged to the budget, and it waits out a short back-off."""
        deadline_s = time.monotonic() + _RESTORE_WAIT_S
        while True:
            try:
                return self._resize(id, changes, "Restored")
            except DeferredError:
                pause_s = self._node.api.pause_left_s
                if not pause_s or time.monotonic() + pause_s > deadline_s:
                    raise
                time.sleep(pause_s)

    def _resize(self, id: str, changes: Values, reason: str) -> None:
        pod, container = self._resizer.locate(id)
        text = ", ".join(
            f"{title(knob)} {shown(knob, container.values[knob])} -> {shown(knob, value)}"
            for knob, value in sorted(changes.items())
        )
        if other := self._node.other_agent():
            raise EngineError(f"the agent in pod {other} manages this node; remove that one first")
        self._node.store.secure(id)
        try:
            self._resizer.resize(id, changes)
        except RefusedError as error:
            message = f"{text}: {error}"
            self._events.about_container(pod, container.name, "ResizeRefused", message, True)
            raise
        if LIMIT[CPU] in changes and (gauge := self._node.gauges.get(id)):
            gauge.limit_moved()
        self._events.about_container(
            pod, container.name, reason, text, topic=tuple(sorted(changes))
        )

    def way_back(self, id: str, original: Settings, now: Settings) -> tuple[Settings, list[str]]:
        pod, container = self._resizer.locate(id)
        with self._planning:
            self._tracks.pop(id, None)
        if pod.deleting:
            return {}, []
        if any(now.get(knob, 0) < original.get(knob, 0) for knob in REQUEST.values()):
            self._resizer.let_others_finish()  # they may be giving back the room that it needs
        situation = self._situation(pod, container)
        if original.get(LIMIT[MEMORY], math.inf) < now.get(LIMIT[MEMORY], 0):
            running = container.runtime_id
            situation.resident_bytes = (
                resident_bytes(CgroupFinder().find(running)) if running else 0
            )
        changes, lines = homeward(original, now, situation)
        if lines:
            self._events.about_container(pod, container.name, "NotRestored", "; ".join(lines), True)
        return changes, lines

    def restarting(self) -> bool:
        namespace, pod_name = os.environ.get("POD_NAMESPACE"), os.environ.get("POD_NAME")
        if not (namespace and pod_name):
            return False
        try:
            return successor_expected(self._node.api, namespace, pod_name, self._node.name)
        except EngineError as error:
            log.warning("cannot tell an update from a removal, so restoring: %s", error)
            return False

    def announce_shortage(self, advice: str | None) -> None:
        if advice is None:
            self._events.about_node("ShortageOver", "the node is no longer short")
        else:
            self._events.about_node("Shortage", advice, warning=True)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        try:
            if not self._node.other_agent():
                self._node.store.flush()
        except EngineError as error:  # whatever a resize depends on was sent before it
            log.debug("entries not tidied: %s", error)
        self._node.release()
