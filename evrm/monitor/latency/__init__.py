"""Reading the latency of services."""
