"""Awkward inputs, derived from the configured cases of any kernel."""
