"""Speed and memory, measured beside TRL. docs/performance.md has the method and the figures."""
