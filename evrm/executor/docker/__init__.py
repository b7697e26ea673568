"""Changing containers."""
