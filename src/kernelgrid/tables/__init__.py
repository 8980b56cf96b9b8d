"""Cell files to tables and verdicts. Imports neither torch nor triton."""
