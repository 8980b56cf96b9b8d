"""The command line, which only starts a study. Snakemake is the interface to everything else."""
