"""Changing systemd units."""
