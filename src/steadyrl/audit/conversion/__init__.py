"""Writes another framework's config as a steadyrl recipe, and accounts for every setting that it leaves."""
