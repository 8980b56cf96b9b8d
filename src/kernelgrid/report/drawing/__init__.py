"""Seaborn drawings of charts. Imported only when a figure is out of date, since seaborn takes a second."""
