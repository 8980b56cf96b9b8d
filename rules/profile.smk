localrules:
    profile,
    ncu,


rule profile:
    """Profile the cells that the key `profile` chooses. Updates the report if that measures nothing."""
    input:
        INPUTS.work,
        tables=lambda wildcards: chosen_files(INPUTS.study, ".parquet"),
    log:
        "results/logs/profile.log",
    priority: turn("profile")
    conda:
        ANALYSIS_ENV
    resources:
        turn=1,
    params:
        command=command("operators"),
    message:
        "Print the profiles' totals"
    shell:
        "{params.command} {input.tables:q} 2>&1 | tee {log:q}"


use rule measure as trace with:
    """Run one cell under torch.profiler."""
    output:
        table="results/profiles/{cell}.parquet",
        trace="results/profiles/{cell}.pt.trace.json",
    log:
        "results/logs/{cell}.trace.log",
    message:
        "Profile {wildcards.cell}"


rule ncu:
    """Print Nsight Compute's counters for the cells that the key `profile` chooses."""
    input:
        lambda wildcards: chosen_files(INPUTS.study, ".ncu.txt", needs_gpu=True),
    log:
        "results/logs/ncu.log",
    conda:
        ANALYSIS_ENV
    message:
        "Print the counters"
    shell:
        "tail -v -n +1 {input:q} 2>&1 | tee {log:q}"


rule counters:
    """Run one cell under Nsight Compute, which must start the process itself."""
    output:
        multiext("results/profiles/{cell}", ".ncu-rep", ".ncu.csv", ".ncu.txt"),
    log:
        "results/logs/{cell}.ncu.log",
    conda:
        MEASURE_ENV
    resources:
        gpu=1,
    params:
        command=command("counters", "--plan", PLAN),
    message:
        "Collect the counters of {wildcards.cell}"
    shell:
        "{params.command} --cell {wildcards.cell:q} > {log:q} 2>&1"
