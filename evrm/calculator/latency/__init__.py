"""Holding latency targets: whom to take from, what, and how much."""
