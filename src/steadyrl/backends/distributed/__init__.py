"""Many devices. Rank 0 runs the one training loop, and shares out the sampling and the passes."""
