"""Where each tick's snapshot goes: the recording and the metrics."""
