"""Whether the agent's DaemonSet will start another agent on this node."""

from collections.abc import Mapping

from evrm.platform.kube.api import Api, Json


def successor_expected(api: Api, namespace: str, pod_name: str, node_name: str) -> bool:
    pod = api.find(f"/api/v1/namespaces/{namespace}/pods/{pod_name}") or {}
    for owner in pod.get("metadata", {}).get("ownerReferences", []):
        if owner["kind"] == "DaemonSet":
            found = api.find(f"/apis/apps/v1/namespaces/{namespace}/daemonsets/{owner['name']}")
            if found and "deletionTimestamp" not in found["metadata"]:
                node = api.get(f"/api/v1/nodes/{node_name}")
                return selects(found["spec"]["template"]["spec"], node)
    return False


def selects(spec: Json, node: Json) -> bool:
    """Whether a pod of this spec may run on the node. In doubt no, as that leads to a restore."""
    labels = node["metadata"].get("labels", {})
    fields = {"metadata.name": node["metadata"]["name"]}
    affinity = spec.get("affinity", {}).get("nodeAffinity", {})
    required = affinity.get("requiredDuringSchedulingIgnoredDuringExecution", {})
    tolerates_all = {"operator": "Exists"} in spec.get("tolerations", [])
    return (
        spec.get("nodeSelector", {}).items() <= labels.items()
        and (tolerates_all or not node["spec"].get("taints"))
        and any(
            all(_holds(rule, labels) for rule in term.get("matchExpressions", []))
            and all(_holds(rule, fields) for rule in term.get("matchFields", []))
            for term in required.get("nodeSelectorTerms", [{}])
        )
    )


def _holds(rule: Json, labels: Mapping[str, str]) -> bool:
    value, listed = labels.get(rule["key"]), rule.get("values", [])
    return {
        "In": value in listed,
        "NotIn": value not in listed,
        "Exists": value is not None,
        "DoesNotExist": value is None,
    }.get(rule["operator"], False)
