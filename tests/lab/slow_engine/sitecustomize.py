"""Loaded into EVRM on the modern host, whose emulated engines answer ten times more slowly."""

import os

if "NODE_NAME" in os.environ:
    from evrm.executor.kubernetes.resize import Resizer

    Resizer.VERDICT_S *= 10
else:
    from evrm.platform.docker import client as docker_client

    docker_client.TIMEOUT_S *= 10
