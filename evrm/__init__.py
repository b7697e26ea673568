"""EVRM, an elastic resource manager."""

__version__ = "0.1.0"
