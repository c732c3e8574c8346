"""Many devices. Rank 0 leads: it runs the one training loop, and shares out the sampling and the passes."""
