"""Sampling through vLLM servers, as vLLM 0.35 defines their routes."""
