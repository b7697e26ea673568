"""The [kubernetes] section."""

from evrm.config.base import Section


class KubernetesConfig(Section):
    url: str | None = None  # KUBECONFIG wins over it
