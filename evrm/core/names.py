"""The names that an instance answers to."""

from collections.abc import Iterable
from fnmatch import fnmatchcase


def service_names(service: str | None) -> tuple[str, ...]:
    """From Compose's `project/service`: that, and each part alone."""
    return tuple(filter(None, (service, *service.split("/", 1)))) if service else ()


def any_match(names: Iterable[str | None], globs: Iterable[str]) -> bool:
    known = list(filter(None, names))
    return any(fnmatchcase(name, glob) for glob in globs for name in known)
