use rule all as retry with:
    default_target: False
    input:
        lambda wildcards: session.force_failed(workflow, STUDY),
        rules.all.input,


rule prune:
    log:
        "results/logs/prune.log",
    """Delete the stored cells that no config names any more."""
    localrule: True
    conda:
        ANALYSIS_ENV
    params:
        command=command("prune", "--plan", STUDY.plan_path),
    message:
        "Prune the cells that no config names"
    shell:
        "{params.command} 2>&1 | tee {log:q}"
