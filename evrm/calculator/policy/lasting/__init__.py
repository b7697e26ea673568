"""Decisions whose cost comes later. Each has its own actor, and a rule for a model without one."""
