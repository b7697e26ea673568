"""Comparing the agent with tuned rules."""
