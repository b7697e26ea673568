"""The loop: read, decide, apply, and give everything back at the end."""
