"""EVRM, an elastic resource manager. The names in `__all__` are its public Python API."""

from importlib import import_module
from typing import TYPE_CHECKING

from evrm.core.version import __version__ as __version__

if TYPE_CHECKING:
    from evrm.api import Allocation, Calculator, EvrmError, ModelError, Reading
    from evrm.client import push_latency

__all__ = ["Allocation", "Calculator", "EvrmError", "ModelError", "Reading", "push_latency"]


def __getattr__(name: str) -> object:
    # The API needs numpy, which `evrm --help` should not wait for.
    if name in __all__:
        return getattr(import_module("evrm.client" if name == "push_latency" else "evrm.api"), name)
    raise AttributeError(f"module 'evrm' has no attribute {name!r}")
