"""Reads settings, with their files and lines, from documents, launch scripts and Python. Nothing is ever run."""
