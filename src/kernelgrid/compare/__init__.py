"""Saved runs, and what changed between two runs."""
