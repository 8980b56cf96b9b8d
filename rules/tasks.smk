use rule measure as ceilings with:
    """Measure the GPU's copy bandwidth and matrix throughput."""
    output:
        table="results/tasks/ceilings-{key}.parquet",
    log:
        "results/logs/ceilings-{key}.log",
    # First, so that the measuring process loads cuBLAS before the cells and not among them.
    priority: 1_000_000_000
    message:
        "Measure the GPU's ceilings"


use rule measure as launch with:
    """Measure the host's cost of launching a kernel."""
    output:
        table="results/tasks/launch-{key}.parquet",
    log:
        "results/logs/launch-{key}.log",
    priority: 0
    message:
        "Measure launch overhead"
