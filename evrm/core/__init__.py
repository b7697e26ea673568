"""What every layer shares: resources, units, errors, contracts and the snapshot."""
