"""Changing pods."""
