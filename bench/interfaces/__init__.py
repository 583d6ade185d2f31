"""Times one layer through each interface, beside each host's own path. scripts/bench-interfaces runs it."""
