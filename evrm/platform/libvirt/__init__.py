"""Talking to libvirt."""
