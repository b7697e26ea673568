"""Settings from the file, flags and labels."""
