"""Check and time Triton kernels over a grid of shapes, dtypes and blocks."""
