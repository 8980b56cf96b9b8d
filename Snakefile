# measure -> aggregate -> validate -> plot -> report, over the grid in config.yaml.


include: "rules/common.smk"


wildcard_constraints:
    cell=r"[\w-]+/[\w-]+",
    key="[0-9a-f]{16}",


resource_scopes:
    gpu="local",
    turn="global",


localrules:
    all,
    aggregate,
    validate,
    plot,
    report,


onstart:
    startup.start_run(SNAKEMAKE, INPUTS.study, HOME)


onsuccess:
    startup.end_run(INPUTS.study)


onerror:
    startup.end_run(INPUTS.study)


# Prints the summary, and fails if a cell has failed. It has no output, so it runs every time.
# The other rules that close a run, and print to the terminal, inherit from it.
rule all:
    default_target: True
    input:
        INPUTS.for_all,
    log:
        "results/logs/verdict.log",
    priority: turn("all")
    conda:
        ANALYSIS_ENV
    resources:
        turn=1,
    params:
        command=command("verdict", "--results", "results", flags=["-S"]),
    message:
        "Print the summary"
    shell:
        "{params.command} 2>&1 | tee {log:q}"


rule measure:
    """Check and time one cell. Its name holds a hash of all that it depends on, so it needs no input."""
    output:
        table="results/cells/{cell}.parquet",
    log:
        "results/logs/{cell}.log",
    priority: lambda wildcards: INPUTS.study.priority(wildcards.cell)
    conda:
        MEASURE_ENV
    resources:
        gpu=1,
    params:
        command=on_worker(),
    message:
        "Measure {wildcards.cell}"
    shell:
        "{params.command} --output {output.table:q} --log {log:q}"


rule aggregate:
    """Gather today's cells into tables."""
    input:
        INPUTS.cells,
    output:
        "results/measurements.parquet",
        captioned("results/measurements.csv", "measurements", "Tables"),
        multiext("results/launch", ".parquet", ".csv"),
        "results/checks.parquet",
        "results/ceilings.parquet",
    log:
        "results/logs/aggregate.log",
    conda:
        ANALYSIS_ENV
    threads: 2
    params:
        command=command("aggregate", "--plan", PLAN, "--results", "results"),
        stamp=stamp("aggregate"),
    message:
        "Aggregate the cells"
    shell:
        "{params.command} --threads {threads} > {log:q} 2>&1 && {params.stamp}"


rule validate:
    """Give each cell its verdict, from the stored error statistics and today's tolerances."""
    input:
        "results/checks.parquet",
    output:
        "results/validation.parquet",
        captioned("results/validation.csv", "validation", "Tables"),
    log:
        "results/logs/validate.log",
    conda:
        ANALYSIS_ENV
    params:
        command=command("validate", "--plan", PLAN, "--results", "results", "--commit", COMMIT),
        stamp=stamp("validate"),
    message:
        "Validate the cells"
    shell:
        "{params.command} > {log:q} 2>&1 && {params.stamp}"


rule plot:
    """Draw the figures. They are no outputs, so that those whose data is unchanged survive a rerun."""
    input:
        TABLES,
    output:
        "report/figures/figures.json",
    log:
        "results/logs/plot.log",
    conda:
        ANALYSIS_ENV
    threads: 8
    params:
        command=command("plot", "--results", "results", "--figures", "report/figures"),
        stamp=stamp("plot"),
    message:
        "Draw the figures"
    shell:
        "{params.command} --processes {threads} > {log:q} 2>&1 && {params.stamp}"


rule report:
    """Write the page and the terminal's summary."""
    input:
        TABLES,
        "report/figures/figures.json",
        profiles=INPUTS.profiles,
    output:
        "results/summary.txt",
        "results/summary.md",
        "results/failed.txt",
        gallery=gallery("results/gallery"),
        page=captioned("report/index.html", "page", "Overview"),
    log:
        "results/logs/report.log",
    conda:
        ANALYSIS_ENV
    params:
        command=command("report", *COMPARE, *SHIP, *["--allow-unchecked"] * STUDY.config.allow_unchecked),
        stamp=stamp("report"),
    message:
        "Write the report"
    shell:
        "{params.command} --gallery {output.gallery:q} --output {output.page:q}"
        " --profiles {input.profiles:q} > {log:q} 2>&1 && {params.stamp}"


include: "rules/tasks.smk"
include: "rules/tune.smk"
include: "rules/upkeep.smk"
include: "rules/report.smk"
include: "rules/edges.smk"
include: "rules/profile.smk"
