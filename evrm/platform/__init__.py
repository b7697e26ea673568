"""Connections and kernel files that both monitors and executors need."""
