"""These tests run inside the modern host, which tests/engines/test_modern_host.py starts."""

import pytest

from tests.lab.base import IN_GUEST, Namespace
from tests.lab.docker import DockerLab

collect_ignore_glob = [] if IN_GUEST else ["test_*.py"]


@pytest.fixture(scope="module")
def docker_engine(tmp_path_factory):
    with Namespace() as namespace, DockerLab(namespace, tmp_path_factory.mktemp("docker")) as lab:
        yield lab


@pytest.fixture
def docker_lab(docker_engine):
    """A private Docker with the cgroupfs driver, emptied after the test."""
    yield docker_engine
    docker_engine.clear()
