"""The policy behind an OpenAI-compatible endpoint, for agents that know nothing of steadyrl."""
