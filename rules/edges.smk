localrules:
    edges,
    edge_tables,


use rule measure as probe with:
    """Check one kernel on one awkward input. As with `measure`, its name holds a hash, so it needs no input."""
    output:
        table="results/edges/{cell}.parquet",
    log:
        "results/logs/edges/{cell}.log",
    priority: lambda wildcards: INPUTS.probe_study.priority(wildcards.cell)
    params:
        command=with_probes("measure", "--gpus", STUDY.gpus, flags=["-S"]),
    message:
        "Probe {wildcards.cell}"


use rule all as edges with:
    """Try every kernel on awkward inputs. The table is no output, or a failure would delete it."""
    input:
        INPUTS.probes,
        INPUTS.work,
    log:
        "results/logs/edges.log",
    priority: turn("edges")
    params:
        command=with_probes("edges"),
    message:
        "Judge the probes"


rule edge_tables:
    """The same table when it is named as a file, with no verdict."""
    input:
        INPUTS.probes,
    output:
        multiext("results/edges", ".parquet", ".csv"),
    log:
        "results/logs/edge_tables.log",
    conda:
        ANALYSIS_ENV
    params:
        command=with_probes("edges"),
    message:
        "Judge the probes"
    shell:
        "{params.command} > {log:q} 2>&1 || test -f results/edges.parquet"


rule sanitize:
    """Run the cells under compute-sanitizer."""
    log:
        "results/logs/sanitize.log",
    conda:
        MEASURE_ENV
    resources:
        gpu=1,
    params:
        command=command(
            "sanitize",
            "--plan",
            PLAN,
            "--tool",
            STUDY.config.sanitizer,
            "--only",
            *STUDY.config.only,
        ),
    message:
        "Run the cells under compute-sanitizer"
    shell:
        "{params.command} 2>&1 | tee {log:q}"
