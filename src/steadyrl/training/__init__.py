"""The loop and what surrounds it: sources, evaluation, checkpoints and trackers."""
