rule compile:
    """Fill the compilers' caches on up to 16 cores. It holds them all, so nothing is timed meanwhile."""
    output:
        "results/.compiled-on-{cores,[0-9]+}",
    log:
        "results/logs/compile-{cores}.log",
    priority: 1_000_000_000
    conda:
        MEASURE_ENV
    threads: 1_000_000  # Snakemake cuts this down to --cores
    resources:
        gpu=STUDY.gpus,
    params:
        command=on_worker(),
    message:
        "Compile on {wildcards.cores} cores"
    shell:
        "{params.command} --output {output:q} --log {log:q}"


rule ceilings:
    """Measure the GPU's copy bandwidth and matrix throughput."""
    output:
        "results/tasks/ceilings-{key}.parquet",
    log:
        "results/logs/ceilings-{key}.log",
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
