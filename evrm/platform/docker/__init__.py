"""Talking to Docker and Podman."""
