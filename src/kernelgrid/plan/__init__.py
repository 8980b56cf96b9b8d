"""From a config and kernel files to the cells to measure. Imports no torch, pandas or pyarrow."""
