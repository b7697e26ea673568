"""Which units are the system's own, so that no glob opts them in.

No list of the system's services could be complete. So whatever a package installed counts as the
system's unless it is a known server, and a gap in that list only means typing a unit's name.
"""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

_PACKAGE_FOLDERS = (Path("/usr/lib/systemd/system"), Path("/lib/systemd/system"))
_SERVERS = (
    *("nginx", "apache2", "httpd", "caddy", "lighttpd", "haproxy", "varnish", "squid"),
    *("php*-fpm", "uwsgi", "gunicorn", "tomcat*", "jetty*", "jenkins", "gitea"),
    *("redis*", "valkey*", "memcached", "postgresql*", "pgbouncer", "mysql", "mysqld", "mariadb"),
    *("mongod", "cassandra", "clickhouse-server", "elasticsearch", "opensearch", "influxdb"),
    *("rabbitmq-server", "kafka", "nats-server", "mosquitto", "minio"),
    *("prometheus", "grafana-server"),
)
# The system's wherever their files are. Installers, snaps and NixOS put theirs in /etc.
_SYSTEM = (
    *("systemd-*", "dbus*", "udev", "polkit", "getty", "*-getty", "display-manager"),
    *("ssh", "sshd", "sshd-*", "dropbear", "cron", "crond", "cronie", "anacron", "atd"),
    *("rsyslog", "syslog*", "auditd", "chrony*", "ntp*", "nscd", "sssd*", "irqbalance"),
    *("NetworkManager*", "networking", "dhclient", "dhcpcd", "wpa_supplicant", "tailscaled"),
    *("docker", "containerd", "podman", "crio", "kubelet", "k3s*", "rke2-*", "libvirtd", "virt*d"),
    *("cloud-init*", "qemu-guest-agent", "nvidia-*", "nix-daemon", "snapd", "snap.*"),
)


def why_exact_only(unit: str, folder: Path, get: Callable[..., Any]) -> str | None:
    """None for a unit that a glob may opt in. `get` gives its properties, as `Bus.get` does."""
    stem = unit.rpartition(".")[0].partition("@")[0]
    if stem == "evrm":  # which `evrm doctor` does not run in
        return "it is EVRM's own"
    if "user.slice" in folder.parts:
        return "it is a user's session"
    if _among(stem, _SYSTEM) or not get("DefaultDependencies", "Unit") or get("BusName"):
        return "it is part of the system"
    if get("Delegate"):
        return "it manages cgroups of its own"
    if _packaged(Path(get("FragmentPath", "Unit"))) and not _among(stem, _SERVERS):
        return "it came with a package, and is no known server"
    return None


def _packaged(file: Path) -> bool:
    """A copy in /etc, as `systemctl edit --full` makes, is still the package's unit."""
    generated = file.parent.name.startswith("generator")  # as from a script in /etc/init.d
    return generated or any((folder / file.name).is_file() for folder in _PACKAGE_FOLDERS)


def _among(stem: str, globs: Sequence[str]) -> bool:
    return any(fnmatchcase(stem, glob) for glob in globs)
