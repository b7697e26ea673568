apiVersion: v1
kind: Namespace
metadata:
  name: evrm-system
  labels:
    # The agent reads the node's cgroups and processes, which the stricter levels forbid.
    pod-security.kubernetes.io/enforce: privileged
