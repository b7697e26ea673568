"""Applying limits."""
