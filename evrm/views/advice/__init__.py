"""What a history says an operator should do."""
