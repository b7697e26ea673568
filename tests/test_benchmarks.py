"""The scripts behind the published figures run too seldom to notice that a name has moved."""

import importlib
from pathlib import Path

import pytest

SCRIPTS = sorted((Path(__file__).parents[1] / "benchmarks").glob("*.py"))


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_it_finds_what_it_imports(script):
    assert importlib.import_module(f"benchmarks.{script.stem}").__doc__
