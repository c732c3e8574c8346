"""Tiny models and independent references, shared by the tests."""
