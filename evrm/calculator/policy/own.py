"""A policy of the user's own, from a file or a module."""

import contextlib
import importlib
import sys
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import cast

from evrm.calculator.policy.protocol import Policy, name_of
from evrm.core.errors import EvrmError
from evrm.core.units import printable

_METHODS = ("propose", "keep", "offload")


def load_own(source: str, name: str, parameters: Mapping[str, object]) -> Policy:
    """The class `name` of `source`, called with `parameters`. What it raises becomes one line."""
    with _explained(f"{source}:{name}"):
        module = _read(Path(source)) if source.endswith(".py") else importlib.import_module(source)
        policy = getattr(module, name)(**parameters)
    if not callable(getattr(policy, "propose", None)):
        raise EvrmError(printable(f"{source}:{name} is no policy; give it propose(state, history)"))
    methods = {
        method: _explained(f"{source}:{name}")(getattr(policy, method))
        for method in _METHODS
        if hasattr(policy, method)
    }
    return cast(Policy, SimpleNamespace(name=str(name_of(policy)), **methods))


def _read(path: Path) -> ModuleType:
    """Afresh each time, so that a reload takes up an edit."""
    module = ModuleType(f"evrm_own_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses look their module up
    exec(compile(path.expanduser().read_bytes(), path, "exec"), vars(module))
    return module


@contextlib.contextmanager
def _explained(policy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        ours = (str(Path(__file__).parents[2]), contextlib.__file__, importlib.__file__, "<")
        frames = traceback.extract_tb(error.__traceback__)
        theirs = next((frame for frame in frames if not frame.filename.startswith(ours)), None)
        where = f" at {theirs.filename}, line {theirs.lineno}" if theirs else ""
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise EvrmError(
            printable(f"the policy {policy} failed{where} ({cause}); correct it, or choose another")
        ) from error
