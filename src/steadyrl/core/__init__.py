"""Recipes, plans, episodes, findings and the run folder. Nothing here imports torch."""
