"""Seaborn drawings of charts. Imported only when a figure is out of date, since seaborn takes a second."""

import importlib
import sys

# Seaborn takes twice as long to import if it finds scipy, which it needs for none of these drawings.
if "scipy" not in sys.modules:
    sys.modules["scipy"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("seaborn")
    finally:
        del sys.modules["scipy"]
