"""NVIDIA GPUs: their management library, and the gate that tenants preload."""
