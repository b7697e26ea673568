"""Reading instances and the host."""
