apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: evrm-system
resources:
  - namespace.yaml
  - quota.yaml
  - rbac.yaml
  - daemonset.yaml
configMapGenerator:
  - name: evrm-config
    files:
      - evrm.toml
    options:
      immutable: true # the agent may write ConfigMaps in its namespace, but not this one
images:
  - name: evrm
    # Build deploy/Dockerfile, push it to your registry and put its name here.
    newName: localhost/evrm
    newTag: latest
