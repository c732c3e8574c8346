"""The loop and what surrounds it: evaluation, checkpoints, trackers and verification."""
