"""Shaping bandwidth."""
