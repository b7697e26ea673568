"""The [libvirt] section."""

from evrm.config.base import Section


class LibvirtConfig(Section):
    url: str | None = None  # LIBVIRT_DEFAULT_URI wins over it
