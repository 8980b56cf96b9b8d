localrules:
    tune,


checkpoint search:
    """Search one space of tunings. Its finalists become cells, so the rest of the run is planned after it."""
    output:
        "results/searches/{cell}.parquet",
    log:
        "results/logs/searches/{cell}.log",
    conda:
        MEASURE_ENV
    threads: lambda wildcards: search_threads(SNAKEMAKE, STUDY)
    resources:
        gpu=1,
        cpus_per_task=lambda wildcards, threads: threads,
        mem_mb=lambda wildcards, threads: 16_000 + 1_000 * threads,
        runtime=search_minutes(STUDY),
    params:
        command=on_worker(),
    message:
        "Search {wildcards.cell}"
    shell:
        "KERNELGRID_SEARCH_CORES={threads} {params.command} --output {output:q} --log {log:q}"


use rule all as tune with:
    """Search the large spaces of tunings, and then do as `all` does with their finalists."""
    input:
        INPUTS.work,
        STUDY.searches,
    log:
        "results/logs/tune.log",
    priority: turn("tune")
