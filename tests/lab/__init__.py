"""Private engines for tests: each runs in a network namespace with no route out."""
