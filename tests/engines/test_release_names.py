"""A daemon on real containers still has the first release's JSON keys and metrics."""

import pytest

from tests.release import names
from tests.release.test_names import missing

pytestmark = pytest.mark.engine


def test_json_keys_and_metrics(docker_lab, tmp_path):
    assert missing("daemon", names.keys_and_metrics_of_a_daemon(docker_lab, tmp_path)) == []
