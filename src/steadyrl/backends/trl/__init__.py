"""Updates by TRL's GRPOTrainer. Only `options`, `derived_config` and `versions` may be imported without TRL."""
