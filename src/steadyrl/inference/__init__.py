"""Generates replies to requests: with the learner's own weights, or through vLLM."""
