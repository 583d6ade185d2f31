"""Times one layer in hostmoe and in its peers, on the same weights and routing. scripts/compare runs it."""
