# GKE admits a pod of a system-critical priority class only where a quota covers that class.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: evrm-critical-pods
  namespace: evrm-system
spec:
  hard:
    pods: 100k # one on each node, so in effect no limit
  scopeSelector:
    matchExpressions:
      - scopeName: PriorityClass
        operator: In
        values: [system-node-critical]
