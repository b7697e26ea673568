"""From readings to decisions. Pure: the daemon and the simulator run this same code."""
