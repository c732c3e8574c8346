"""The symptoms of a run. docs/diagnose.md gives each threshold."""
