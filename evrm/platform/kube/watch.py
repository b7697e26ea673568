"""The pods of one node, kept current by a watch."""

import random
import threading
from collections.abc import Callable, Mapping

from evrm.core.errors import DeferredError, EngineError
from evrm.platform.kube.api import Api, ApiError, Json
from evrm.platform.kube.pods import Pod, parse_pod

_PATH = "/api/v1/pods"
_FIRST_RETRY_S, _LONGEST_RETRY_S = 0.25, 8.0


class PodWatch:
    """Lists once, then resumes from the last version seen for as long as the server has it."""

    def __init__(self, api: Api, node_name: str) -> None:
        self.pods: Mapping[str, Pod] = {}  # by UID; replaced, never changed
        self.fault: str | None = None
        self._api = api
        self._selector = f"spec.nodeName={node_name}"
        self._version = ""
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._list()
        threading.Thread(target=self._follow, name="kubernetes-watch", daemon=True).start()

    def learn(self, answer: Json) -> Pod:
        """Take in the server's answer to a call of ours, unless the watch is already past it."""
        pod = parse_pod(answer)
        with self._changed:
            if pod.uid in self.pods:
                self._replace({**self.pods, pod.uid: self._newer(pod)})
        return pod

    def wait(self, uid: str, until: Callable[[Pod], bool], timeout_s: float) -> Pod | None:
        """The pod as it is when `until` holds or the time is up; None once it is gone."""
        with self._changed:
            self._changed.wait_for(
                lambda: self._closed.is_set() or uid not in self.pods or until(self.pods[uid]),
                timeout_s,
            )
            return self.pods.get(uid)

    def _newer(self, pod: Pod) -> Pod:
        known = self.pods.get(pod.uid, pod)
        return max(pod, known, key=lambda each: (len(each.version), each.version))

    def _replace(self, pods: Mapping[str, Pod]) -> None:
        self.pods = pods
        self._changed.notify_all()

    def _list(self) -> None:
        listing = self._api.get(_PATH, fieldSelector=self._selector)
        with self._changed:
            self._replace({pod.uid: pod for pod in map(parse_pod, listing["items"])})
        self._version = listing["metadata"]["resourceVersion"]

    def _follow(self) -> None:
        retry_s = _FIRST_RETRY_S
        while not self._closed.is_set():
            try:
                if not self._version:
                    self._list()
                events = self._api.watch(
                    _PATH, fieldSelector=self._selector, resourceVersion=self._version
                )
                self.fault = None
                for event in events:
                    self._take(event["type"], event["object"])
                    retry_s = _FIRST_RETRY_S
            except EngineError as error:
                # The version has expired, or the server has yet to reach it.
                if isinstance(error, ApiError) and error.status in (410, 504):
                    self._version = ""
                elif not isinstance(error, DeferredError):
                    self.fault = str(error)
            except Exception as error:  # a dead watch would leave stale pods looking current
                self.fault = f"cannot read the API server's answer ({error!r})"
                self._version = ""
            self._closed.wait(max(retry_s * random.uniform(1, 1.5), self._api.pause_left_s))
            retry_s = min(retry_s * 2, _LONGEST_RETRY_S)

    def _take(self, kind: str, item: Json) -> None:
        if kind == "ERROR":
            raise ApiError(item.get("code", 500), item.get("message", "the watch failed"))
        with self._changed:
            if kind == "DELETED":
                self._replace({k: v for k, v in self.pods.items() if k != item["metadata"]["uid"]})
            elif kind != "BOOKMARK":
                pod = self._newer(parse_pod(item))
                self._replace({**self.pods, pod.uid: pod})
        self._version = item["metadata"]["resourceVersion"]

    def close(self) -> None:
        self._closed.set()
        with self._changed:
            self._changed.notify_all()
