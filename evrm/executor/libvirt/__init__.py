"""Changing guests."""
