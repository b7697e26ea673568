"""Every name that the first release offered is still there."""

import pytest

from tests.release import names
from tests.release.test_files import RELEASE


def missing(kind, present):
    released = (RELEASE / f"names/{kind}.txt").read_text().splitlines()
    assert released
    return sorted(set(released) - set(present))


@pytest.mark.parametrize(
    ("kind", "present"),
    [("flags", names.flags), ("config", names.config_keys), ("python", names.python_arguments)],
)
def test_flags_settings_and_arguments(kind, present):
    assert missing(kind, present()) == []


def test_json_keys():
    assert missing("json", names.keys_without_a_host(RELEASE)) == []
