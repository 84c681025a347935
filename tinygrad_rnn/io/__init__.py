"""Checkpoints, and other frameworks' weights."""
