rule ceilings:
    """Measure the GPU's copy bandwidth and matrix throughput."""
    output:
        "results/tasks/ceilings-{key}.parquet",
    log:
        "results/logs/ceilings-{key}.log",
    # First, so that the measuring process loads cuBLAS before the cells and not among them.
    priority: 1_000_000_000
    conda:
        MEASURE_ENV
    resources:
        gpu=1,
    params:
        command=on_worker(),
    message:
        "Measure the GPU's ceilings"
    shell:
        "{params.command} --output {output:q} --log {log:q}"


rule launch:
    """Measure the host's cost of launching a kernel."""
    output:
        "results/tasks/launch-{key}.parquet",
    log:
        "results/logs/launch-{key}.log",
    conda:
        MEASURE_ENV
    resources:
        gpu=1,
    params:
        command=on_worker(),
    message:
        "Measure launch overhead"
    shell:
        "{params.command} --output {output:q} --log {log:q}"
