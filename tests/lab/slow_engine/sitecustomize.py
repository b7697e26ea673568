"""Loaded into EVRM on the modern host, whose emulated engines answer ten times more slowly."""

from evrm.platform.docker import client as docker_client

docker_client.TIMEOUT_S *= 10
