"""Runs tests/modern on the modern host, a part at a time. Each pytest worker boots it once."""

from pathlib import Path

import pytest

from tests.lab.base import require
from tests.lab.kubernetes import TOOLS
from tests.lab.modern import ModernHost

pytestmark = [pytest.mark.engine, pytest.mark.modern]

FILES = sorted((Path(__file__).parents[1] / "modern").glob("test_*.py"))
PARTS = {file.stem.removeprefix("test_"): f"tests/modern/{file.name}" for file in FILES}
# The longest go first, so that two guests finish at about the same time.
PARTS = {name: PARTS[name] for name in ("systemd_driver", "ledger", "kubelet")} | PARTS


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with ModernHost(tmp_path_factory.mktemp("modern")) as guest:
        guest.sync()
        yield guest


@pytest.mark.timeout(2400)  # the first run also builds the guest's disk
@pytest.mark.parametrize("part", PARTS)
def test_on_the_modern_host(host, part):
    if part == "kubelet":
        require(TOOLS.exists(), "no Kubernetes programs: run .ci/kubernetes-tools")
    # With CI=true nothing is skipped. The outer conftest.py only adds slow imports.
    command = "CI=true pytest -v --tb=short --confcutdir=tests/modern"
    status, _ = host.run(f"{command} {PARTS[part]}", timeout_s=1200, echo=True)
    assert status == 0
