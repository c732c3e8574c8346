"""Runs a recipe on another library's trainer. Only `engine` and `versions` may be imported without TRL."""
