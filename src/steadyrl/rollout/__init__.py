"""From tasks to scored groups of episodes."""
