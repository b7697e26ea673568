"""What the Kubernetes monitor and executor share. Private to the two."""
