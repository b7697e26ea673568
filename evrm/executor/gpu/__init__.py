"""Steering the gates in tenants' processes, and parking."""
