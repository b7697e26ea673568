"""The labs, as fixtures. An engine starts once, when the first test asks for it."""

import pytest

from tests.lab.base import Namespace
from tests.lab.docker import DockerLab


@pytest.fixture(scope="session")
def namespace():
    with Namespace() as made:
        yield made


@pytest.fixture(scope="session")
def docker_engine(namespace, tmp_path_factory):
    with DockerLab(namespace, tmp_path_factory.mktemp("docker")) as lab:
        yield lab


@pytest.fixture
def docker_lab(docker_engine):
    """The shared engine, emptied after the test."""
    yield docker_engine
    docker_engine.clear()
