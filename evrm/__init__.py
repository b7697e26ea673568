"""EVRM, an elastic resource manager. The names in `__all__` are its public Python API."""

from typing import TYPE_CHECKING

from evrm.core.version import __version__ as __version__

if TYPE_CHECKING:
    from evrm.api import Allocation, Calculator, EvrmError, ModelError, Reading

__all__ = ["Allocation", "Calculator", "EvrmError", "ModelError", "Reading"]


def __getattr__(name: str) -> object:
    # The API needs numpy, which `evrm --help` should not wait for.
    if name in __all__:
        from evrm import api

        return getattr(api, name)
    raise AttributeError(f"module 'evrm' has no attribute {name!r}")
