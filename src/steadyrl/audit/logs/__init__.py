"""Whether a run went wrong, at which step, and what to try."""
