"""Data, messages and rewards. Nothing here imports torch."""
