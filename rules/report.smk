localrules:
    export,
    save,
    render,


report: str(CAPTIONS / "workflow.rst")


rule export:
    """Write the tunings to ship."""
    input:
        TABLES,
        stamp("report"),
    output:
        multiext("results/tunings/", "best.csv", "best.json", "configs.py"),
    log:
        "results/logs/export.log",
    conda:
        ANALYSIS_ENV
    params:
        command=command("export", "--results", "results", "--output", "results/tunings"),
    message:
        "Export the best tunings"
    shell:
        "{params.command} 2>&1 | tee {log:q}"


rule save:
    """Keep the last run under the name in `run`. Alone it measures nothing, so it is safe after an edit."""
    input:
        lambda wildcards: everything() if len(workflow.dag_settings.targets) > 1 else [],
    log:
        "results/logs/save.log",
    conda:
        ANALYSIS_ENV
    params:
        command=command("save", "--results", "results", f"--name={STUDY.config.run or ''}"),
    message:
        "Save the run"
    shell:
        "{params.command} 2>&1 | tee {log:q}"


rule render:
    """Report the stored run in `run`, or else the newest reference run, without measuring."""
    log:
        "results/logs/render.log",
    conda:
        ANALYSIS_ENV
    threads: 4
    params:
        command=command("render", "--results", "results", f"--run={STUDY.config.run or ''}"),
        compare=STUDY.config.compare.model_dump_json(),
    message:
        "Render a stored run"
    shell:
        "{params.command} --compare {params.compare:q} --processes {threads} 2>&1 | tee {log:q}"
