"""The commands. Each module parses, calls and prints; torch is imported only once it is needed."""
