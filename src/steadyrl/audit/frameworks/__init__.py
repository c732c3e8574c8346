"""What each framework does with a config: its keys and defaults by version, its arithmetic and its refusals."""
