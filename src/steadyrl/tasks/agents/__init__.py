"""Environments for agents: the protocol, their prompts and actions, adapters, and the pool that runs them."""
