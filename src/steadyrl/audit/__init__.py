"""Explains configs without running them. Nothing here imports torch, or the framework that it explains."""
