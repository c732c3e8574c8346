"""Updates by TRL's GRPOTrainer. Only `options` and `derived_config` may be imported without TRL."""
