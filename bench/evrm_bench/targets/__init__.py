"""Scenarios with a latency target."""
