"""The [systemd] section. It has no keys, since a host has one system manager."""

from evrm.config.base import BackendSection


class SystemdConfig(BackendSection):
    ADDRESS = None
