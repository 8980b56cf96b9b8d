"""Figures, the page and the text summaries of a run."""
