"""How much memory a steadyrl recipe will take on each device, and what would make it fit."""
