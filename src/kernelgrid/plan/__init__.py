"""Config to cells. Imports neither torch nor triton."""
