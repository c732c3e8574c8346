"""Runs that test a claim: that the promises hold on a model, and that TRL computes the same."""
