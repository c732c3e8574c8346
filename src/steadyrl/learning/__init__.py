"""From scored episodes to updated weights."""
