"""Settings for all tests."""

from hypothesis import HealthCheck, settings

# The same examples on every run, and no limit on time: CI machines are noisy.
settings.register_profile(
    "evrm", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("evrm")
