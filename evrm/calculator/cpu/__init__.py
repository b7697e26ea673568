"""What only the CPU has: weights and pinning."""
