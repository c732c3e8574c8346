"""Finding, calling and guarding reward functions."""
