"""Holds the models and makes the updates: on one device, on many, or through TRL."""
