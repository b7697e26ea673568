"""Random mixes of containers, to check that no instance does worse than with no EVRM."""
