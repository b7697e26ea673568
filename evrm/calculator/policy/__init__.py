"""Policies, which propose shares: the trained actor with its features, and rules."""
